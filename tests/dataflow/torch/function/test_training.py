"""Ways of writing a training step, each against the same script with no decorator."""

import copy
import signal

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.dataflow.torch.function.scripts import (
    agrees,
    batch,
    decorate,
    loss_of,
    mlp,
    programs,
    step_of,
    traces,
    training,
)


def gradients(model):
    return [p.grad for p in model.parameters()]


@pytest.mark.parametrize("clearing", ["first", "last", "outside", "to zero", "never"])
def test_gradients_are_cleared_anywhere(clearing, copies):
    def script(decorator):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)

        @decorator
        def step(x, y):
            if clearing in ("first", "to zero"):
                optimizer.zero_grad(set_to_none=clearing == "first")
            loss = loss_of(model, x, y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if clearing == "last":
                model.zero_grad()
            return loss, norm

        for number, rows in enumerate((5, 7, 2, 5)):
            if number == 1:
                copies.clear()
            if clearing == "outside":
                optimizer.zero_grad()
            yield step(*batch(rows))
        assert not copies.read and not copies.write
        yield gradients(model), model.state_dict(), optimizer.state_dict()

    (step,) = agrees(script)
    assert traces(step) == (2 if clearing in ("to zero", "never") else 1)


def test_gradients_accumulate_over_calls_and_functions(copies):
    def script(decorator):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        accumulate = decorator(lambda x, y: (loss_of(model, x, y) / 3).backward())
        update = decorator(lambda: (optimizer.step(), optimizer.zero_grad()))
        for number in range(9):
            accumulate(*batch())
            if number % 3 == 2:
                update()
            if number == 2:
                copies.clear()
        assert not copies.read and not copies.write
        accumulate(*batch())
        loss_of(model, *batch()).backward()
        accumulate(*batch())
        yield gradients(model), model.state_dict()

    assert list(map(traces, agrees(script))) == [2, 1]


def test_the_optimiser_or_the_backward_pass_stays_outside():
    def script(decorator):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        backward = decorator(lambda x, y: loss_of(model, x, y).backward())
        update = decorator(optimizer.step)
        for _ in range(2):
            backward(*batch())
            optimizer.step()
            optimizer.zero_grad()
        for _ in range(3):
            loss_of(model, *batch()).backward()
            update()
        yield model.state_dict()

    agrees(script)


def test_a_gradient_that_is_kept_keeps_its_value():
    def script(decorator):
        model, kept = mlp(), []
        step = decorator(lambda x, y: (model.zero_grad(), loss_of(model, x, y).backward()))
        for _ in range(3):
            step(*batch())
            kept += [model[0].weight.grad, model[0].bias.grad.detach()]
        yield kept

    (step,) = agrees(script)
    assert programs(step) == 1


def test_two_optimisers_train_against_each_other():
    def script(decorator):
        maker, critic = nn.Linear(2, 4), mlp()
        making, judging = (torch.optim.Adam(x.parameters(), 0.02) for x in (maker, critic))

        @decorator
        def step(real, noise):
            fake = maker(noise)
            judging.zero_grad()
            (critic(fake.detach()).mean() - critic(real).square().mean()).backward()
            judging.step()
            making.zero_grad()
            critic.requires_grad_(False)
            loss = -critic(fake).mean()
            loss.backward()
            critic.requires_grad_(True)
            making.step()
            return loss.item()

        for _ in range(4):
            yield step(torch.randn(5, 4), torch.randn(5, 2))
        yield maker.state_dict(), critic.state_dict(), gradients(critic)

    (step,) = agrees(script)
    assert traces(step) == 1


def test_a_layer_is_frozen_and_thawed_midway():
    def script(decorator):
        model, optimizer, step = training(decorator)
        for trains in (True, True, False, False, True, True):
            model[0].requires_grad_(trains)
            yield step(*batch())
        yield model.state_dict(), optimizer.state_dict()

    agrees(script)


def test_an_average_of_the_weights_is_kept_outside(copies):
    def script(decorator):
        model, _, step = training(decorator)
        average = torch.optim.swa_utils.AveragedModel(model)
        by_hand = {name: x.clone() for name, x in model.state_dict().items()}
        for number in range(4):
            step(*batch())
            average.update_parameters(model)
            for name, x in model.state_dict().items():
                by_hand[name].lerp_(x, 0.1)
            if number == 0:
                copies.clear()
        assert not copies.write
        yield average.state_dict(), by_hand

    agrees(script)


def test_it_rolls_back_from_state_dicts():
    def script(decorator):
        model, optimizer, step = training(decorator)
        step(*batch())
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        for _ in range(2):
            yield step(*batch()), step(*batch())
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(copy.deepcopy(saved[1]))
        yield step(*batch()), model.state_dict(), optimizer.state_dict()

    (step,) = agrees(script)
    assert programs(step) == 1


def test_a_script_goes_to_and_fro_between_two_models():
    def script(decorator):
        models, chosen = [mlp(), mlp()], {}
        step = decorator(torch.no_grad()(lambda x: chosen["model"](x)))
        for number in range(8):
            chosen["model"] = models[number % 2]
            yield step(torch.ones(2, 4))

    (step,) = agrees(script)
    assert traces(step) == 3


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.second.weight = self.first.weight
        self.register_buffer("flipped", self.last.weight.detach().t())

    def forward(self, x):
        x = self.second(self.first(x).tanh())
        return self.last(x) + x @ self.flipped.clone()


def flat():
    """Its parameters are views of one buffer."""
    model = mlp()
    whole = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(whole, model.parameters())
    return model


def normalised():
    first = nn.utils.parametrizations.weight_norm(nn.Linear(4, 6))
    last = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))
    return nn.Sequential(first, nn.ReLU(inplace=True), nn.BatchNorm1d(6), last)


def channels_last():
    layers = nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Flatten()
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def hooked():
    model = mlp()
    model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    model[2].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    model[2].register_full_backward_hook(lambda module, into, out: (into[0].flip(1),))
    model[0].weight.register_hook(lambda gradient: gradient.clamp(max=0.01))
    model[0].bias.register_post_accumulate_grad_hook(lambda p: p.grad.neg_() is None or None)
    return model


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x)
        context.scale = scale
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -context.scale * gradient * context.saved_tensors[0].cos(), None


class Through(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.layers, self.how = mlp(), how

    def forward(self, x):
        return self.how(self.layers[1:], self.layers[0](x))


MODELS = {
    "tied": Tied,
    "flat": flat,
    "normalised": normalised,
    "channels last": channels_last,
    "hooks": hooked,
    "custom Function": lambda: Through(lambda rest, x: rest(Reversed.apply(x * 3, 0.5))),
    "reentrant checkpoint": lambda: Through(lambda f, x: checkpoint(f, x, use_reentrant=True)),
    "checkpoint": lambda: Through(lambda f, x: checkpoint(f, x, use_reentrant=False)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains(name):
    def script(decorator):
        model = MODELS[name]()
        step = decorator(step_of(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)))
        for rows in (5, 3, 8):
            yield step(*batch(rows))
        yield model.state_dict()

    (step,) = agrees(script)
    assert traces(step) == 1


def test_a_hook_that_is_added_later_takes_effect():
    def script(decorator):
        model, _, step = training(decorator)
        step(*batch())
        handle = model[0].weight.register_hook(torch.neg)
        yield step(*batch()), step(*batch())
        handle.remove()
        yield step(*batch()), model.state_dict()

    agrees(script)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_draws_the_same_mask_again(reentrant):
    weight = torch.ones(200, requires_grad=True)

    @decorate
    def step():
        out = checkpoint(lambda x: nn.functional.dropout(x * x), weight, use_reentrant=reentrant)
        out.sum().backward()
        return out.detach()

    out = step()
    assert 50 < out.count_nonzero() < 150
    assert torch.equal(weight.grad, 2 * out)


def test_a_gradient_penalty_differentiates_twice():
    def script(decorator):
        model = mlp()

        @decorator
        def step(x):
            x.requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            (slope.norm(dim=1) - 1).square().mean().backward()

        x = torch.randn(5, 4)
        step(x)
        yield gradients(model), x.requires_grad, x.grad

    agrees(script)


def test_weights_are_written_through_data():
    def script(decorator):
        model = mlp()
        before = model[0].weight.detach()

        @decorator
        def step(x, y):
            loss_of(model, x, y).backward()
            model[0].weight.data = model[0].weight.data - 0.1 * model[0].weight.grad
            model[2].weight.data.add_(model[2].weight.grad.data, alpha=-0.1)
            model[2].bias.data[1:].clamp_(min=0)
            for p in model.parameters():
                p.grad = None
            return model(x).detach()

        for _ in range(3):
            yield step(*batch())
        yield model.state_dict(), before

    (step,) = agrees(script)
    assert traces(step) == 1


def test_weights_are_swapped_and_put_back_within_a_step():
    def script(decorator):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @decorator
        def step(x, y):
            loss_of(model, x, y).backward()
            kept = [p.data for p in model.parameters()]
            for p in model.parameters():
                p.data = p.data + 0.5 * p.grad
            loss_of(model, x, y).backward()
            for p, data in zip(model.parameters(), kept, strict=True):
                p.data = data
            optimizer.step()
            optimizer.zero_grad()

        yield step(*batch()), step(*batch()), model.state_dict()

    agrees(script)


def test_averages_and_a_total_are_kept_inside():
    def script(decorator):
        model, total = mlp(), torch.zeros(())
        average, target = torch.optim.swa_utils.AveragedModel(model), copy.deepcopy(model)
        train = step_of(model, torch.optim.SGD(model.parameters(), 0.1))

        @decorator
        def step(x, y):
            total.add_(train(x, y) + loss_of(target, x, y))
            average.update_parameters(model)
            target.load_state_dict(average.module.state_dict())

        for _ in range(4):
            step(*batch())
            yield total.detach_()
        yield average.state_dict(), target.state_dict()

    (step,) = agrees(script)
    assert traces(step) == 2


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("calls", torch.tensor(0))
        self.last = None

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        self.calls += 1
        self.last = x * 2
        return x - self.mean


def test_a_buffer_that_is_rebound_ends_up_on_the_devices(copies):
    def script(decorator):
        model = Averaging()
        step, history = decorator(model), []
        for number in range(14):
            if number == 8:
                copies.clear()
            if number == 11:
                assert not copies.read and not copies.write
            yield step(torch.randn(5 + number % 2, 4)), model.last
            history += [model.mean] * (number not in range(6, 11))
        yield history, model.state_dict()

    (step,) = agrees(script)
    assert traces(step) <= 5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_sees_each_training_step(mode):
    def script(decorator):
        model = normalised()
        step = decorator(step_of(model, torch.optim.SGD(model.parameters(), 0.1)))
        inside, outside = decorator(mode()(lambda x: model(x))), decorator(model)
        for _ in range(2):
            model.train()
            step(*batch())
            model.eval()
            x = torch.randn(3, 4)
            with mode():
                yield outside(x), inside(x), model(x)

    assert list(map(traces, agrees(script))) == [1, 1, 1]


def test_a_cumulative_average_takes_one_trace():
    def script(decorator):
        norm = nn.BatchNorm1d(6, momentum=None)
        model, _, step = training(decorator, lambda: mlp().insert(2, norm))
        for _ in range(4):
            step(*batch())
            yield model[2].state_dict()

    (step,) = agrees(script)
    assert traces(step) == 1


def test_ctrl_c_lets_the_call_finish(monkeypatch):
    model, optimizer, step = training(decorate)
    step(*batch())
    run = step.session.run

    def interrupted(*request):
        results = run(*request)
        signal.raise_signal(signal.SIGINT)
        return results

    monkeypatch.setattr(step.session, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        step(*batch())
    assert optimizer.state[model[0].weight]["step"] == 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
