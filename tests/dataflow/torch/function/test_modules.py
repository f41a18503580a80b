"""A decorated module, and a backward pass that starts outside a function."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn

from dataflow.errors import UnimplementedError
from tests.dataflow.torch.function.scripts import agrees, batch, decorate, loss_of, mlp, traces


def test_it_takes_the_place_of_a_submodule():
    def script(decorator):
        model = nn.Sequential(decorator(mlp()), nn.Linear(3, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for rows in (4, 5, 6):
            loss_of(model, *batch(rows)).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield model.state_dict()
            model[0].load_state_dict(mlp().state_dict())
        yield len(model[0]), model[0][:1](batch()[0])

    (module,) = agrees(script)
    assert traces(module) == 1


def test_it_stays_decorated():
    module = decorate(mlp())
    torch.save(module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (module.eval().to("cpu"), copy.deepcopy(module), loaded):
        each(batch()[0])
        assert traces(each) == 1 and each.session is module.session
    assert loaded[0].weight is not module[0].weight


def test_a_caller_sees_what_a_decorated_function_reads():
    class Scaled:
        def __init__(self):
            self.scale = 1.0

        def apply(self, x):
            return x * self.scale

    def script(decorator):
        scaled, norm, x = Scaled(), decorator(nn.BatchNorm1d(4)), batch()[0]
        inner = decorator(scaled.apply)
        outer = decorator(lambda x: inner(x) + norm(x))
        yield outer(x)
        scaled.scale = 2.0
        yield outer(x)
        norm.eval()
        yield outer(x)

    agrees(script)


def test_buffers_are_written_once_and_differentiated_as_they_were():
    def script(decorator):
        last = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
        model = decorator(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), last))
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(2):
            (loss_of(model, *batch()) + loss_of(model, *batch())).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield model.state_dict()

    agrees(script)


def test_a_language_model_gives_its_gradients():
    def script(decorator):
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11)
        model, tokens = decorator(transformers.GPT2LMHeadModel(config)), torch.randint(11, (2, 4))
        loss = model.eval()(input_ids=tokens, labels=tokens).loss
        yield torch.autograd.grad(loss, list(model.parameters()))

    agrees(script)


def test_the_backward_pass_has_the_same_mask_and_repeats_no_effect():
    calls, x = [], torch.ones(50, requires_grad=True)
    y = decorate(lambda x: calls.append(1) or nn.functional.dropout(x))(x)
    torch.rand(3)
    y.sum().backward()
    assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < 50 and calls == [1]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda model: nn.init.zeros_(model[0].weight), "written since"),
        (lambda model: model.append(nn.ReLU()), "changed since"),
    ],
)
def test_a_change_before_the_backward_pass_is_refused(change, problem):
    model = decorate(mlp())
    loss = loss_of(model, *batch())
    change(model)
    with pytest.raises(UnimplementedError, match=rf"test_modules.py:\d+: .*{problem}"):
        loss.backward()


def test_a_gradient_is_never_silently_wrong():
    model, stored, x = mlp(), {}, batch()[0].requires_grad_()

    def storing(x):
        stored["penalty"] = model[0].weight.square().sum()
        return model(x)

    with pytest.raises(UnimplementedError, match="stored"):
        (decorate(storing)(x).sum() + stored["penalty"]).backward()
    with pytest.raises(UnimplementedError, match="differentiated again"):
        torch.autograd.grad(decorate(model)(x).sum(), x, create_graph=True)
    handle = model[0].register_full_backward_hook(lambda _, x, y: stored.update(gradient=y))
    with pytest.raises(UnimplementedError, match="hook that changes"):
        decorate(model)(x).sum().backward()
    handle.remove()
    model[0].bias.register_hook(torch.neg)
    with pytest.raises(UnimplementedError, match="hooks twice"):
        decorate(model)(x).sum().backward()


def test_a_result_that_the_steps_own_backward_pass_skipped_is_not_detached():
    generator, critic = nn.Linear(4, 4), mlp()

    @decorate
    def criticise(x, y):
        fake = generator(x)
        (loss := loss_of(critic, fake.detach(), y)).backward()
        return fake, loss / 2

    fake, loss = criticise(*batch())
    assert not loss.requires_grad
    with pytest.raises(UnimplementedError, match=r"Call `backward\(\)` inside"):
        critic(fake).sum().backward()


def test_weights_that_an_argument_came_from_cannot_be_stepped_inside():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @decorate
    def step(hidden):
        model[2](hidden).sum().backward()
        optimizer.step()

    with pytest.raises(UnimplementedError, match=r"test_modules.py:\d+: An argument was computed"):
        step(model[0](batch()[0]))
