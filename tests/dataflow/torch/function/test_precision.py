"""Autocast, `precision=`, and models whose weights are bfloat16."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch import nn

from tests.dataflow.torch.function.scripts import (
    NUMPY,
    agrees,
    batch,
    decorate,
    loss_of,
    mlp,
    traces,
)

BFLOAT16 = torch.bfloat16


def mixed(device="cpu", **options):
    return torch.autocast(device, BFLOAT16, **options)


def rounded(x):
    return x.to(BFLOAT16).float()


def operand_types(plan):
    """Of each op that multiplies."""
    nodes = (x for x in plan._decisions.computation.nodes if x.primitive.multiplicands)
    return [{x.inputs[at].type.dtype.name for at in x.primitive.multiplicands} for x in nodes]


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 50, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def forward(self, tokens):
        return self.model(tokens, labels=tokens, use_cache=False).loss


class Classifier(nn.Sequential):
    def forward(self, x, y):
        return nn.functional.cross_entropy(super().forward(x), y)


def convnet():
    layers = nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 16, 3)
    return Classifier(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(16 * 5 * 5, 7))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(12, 20, 2, batch_first=True), nn.Linear(20, 7)

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.head(self.lstm(x)[0][:, -1]), y)


MODELS = {
    "transformer": lambda: (Language(), torch.randint(50, (3, 11))),
    "convnet": lambda: (convnet(), torch.randn(6, 3, 9, 9), torch.randint(7, (6,))),
    "lstm": lambda: (Recurrent(), torch.randn(5, 9, 12), torch.randint(7, (5,))),
}


def gradients_of(model, context):
    def gradients(*data):
        with context():
            loss = model(*data)
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*model.parameters()])])

    return gradients


@pytest.mark.parametrize("how", ["autocast", "precision"])
@pytest.mark.parametrize("name", MODELS)
def test_the_error_against_float64_is_no_worse_than_pytorchs(name, how):
    model, *data = MODELS[name]()
    doubles = (x.double() if x.is_floating_point() else x for x in data)
    exact = gradients_of(copy.deepcopy(model).double(), nullcontext)(*doubles)
    # Without the instructions, oneDNN has no bfloat16 LSTM.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        theirs = gradients_of(model, mixed)(*data)
    if how == "autocast":
        step = decorate(gradients_of(model, mixed))
    else:
        step = decorate(gradients_of(model, nullcontext), precision="bfloat16")
    error = (step(*data) - exact).norm()
    assert 1e-4 * exact.norm() < error <= (theirs - exact).norm()
    types = operand_types(step.plan(*data))
    # Rotary embeddings turn autocast off for a product of their own.
    assert len(types) > 5 and sum(x != {"bfloat16"} for x in types) <= (name == "transformer")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_only_the_products_inside_the_block_are_rounded(device):
    a, b = torch.randn(5, 40), torch.randn(40, 3)

    @decorate
    def step(a, b):
        with mixed(device):
            inside = a @ b
            with torch.autocast(device, enabled=False):
                exempt = a @ b
        return inside, exempt, a @ b, rounded(a)

    inside, exempt, after, cast = step(a, b)
    torch.testing.assert_close(inside, (rounded(a) @ rounded(b)).to(BFLOAT16))
    torch.testing.assert_close([exempt, after], [a @ b] * 2)
    assert torch.equal(cast, rounded(a))
    assert not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"))


def test_attention_keeps_scores_that_are_exempt_in_float32():
    q, k, v = torch.randn(3, 2, 2, 40, 8)

    @decorate
    def attend(q, k, v):
        weights = torch.softmax(9 * q @ k.mT, -1)
        with mixed():
            return (weights @ v).float()

    expected = rounded(torch.softmax(9 * q @ k.mT, -1)) @ rounded(v)
    torch.testing.assert_close(attend(q, k, v), expected, atol=1e-2, rtol=0)


def test_a_block_around_the_call_counts_too_and_so_does_its_type():
    def script(decorator):
        model, (x, y) = mlp(), batch()
        forward = decorator(model.forward)
        for context in nullcontext(), mixed(), torch.autocast("cpu", torch.float16), mixed():
            with context:
                logits = forward(x)
            nn.functional.cross_entropy(logits.float(), y).backward()
            yield logits, model[0].weight.grad

    (forward,) = agrees(script, 2e-2)
    assert traces(forward) == 3


def test_a_script_for_cuda_keeps_its_scaler():
    model, (x, y) = mlp(), batch()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scaler = torch.amp.GradScaler("cuda", enabled=False)

    @decorate
    def step(x, y):
        with torch.amp.autocast(device_type="cuda", dtype=BFLOAT16):
            loss = loss_of(model, x, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    first, *_, last = (step(x, y) for _ in range(9))
    assert last < 0.7 * first
    assert operand_types(step.plan(x, y)) == [{"bfloat16"}] * 5


def test_bfloat16_weights_train_and_are_saved(tmp_path):
    def script(decorator):
        model = mlp().to(BFLOAT16)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)

        @decorator
        def step(x, y):
            (loss := loss_of(model, x, y)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        x, y = batch()
        yield [step(x.to(BFLOAT16), y) for _ in range(3)]
        if hasattr(step, "save"):
            step.save(tmp_path / "state")
            step(x.to(BFLOAT16), y)
            step.restore(tmp_path / "state")
        yield model.state_dict(), optimizer.state_dict()

    agrees(script, 2e-2)


def test_a_bfloat16_checkpoint_of_a_transformer_loads_and_its_weights_are_not_copied(tmp_path):
    llama().to(BFLOAT16).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=BFLOAT16)
    tokens = torch.randint(50, (2, 7))
    forward = decorate(torch.no_grad()(lambda x: model(x, use_cache=False).logits))
    torch.testing.assert_close(forward(tokens), model(tokens).logits.detach(), atol=4e-3, rtol=0)
    assert operand_types(forward.plan(tokens)).count({"bfloat16"}) > 14


def test_the_compile_backend_takes_the_option():
    layer, x = nn.Linear(40, 3, bias=False), torch.randn(5, 40)
    options = {"devices": [NUMPY], "precision": "bfloat16"}
    found = torch.compile(layer, backend="dataflow", options=options)(x)
    torch.testing.assert_close(found, rounded(x) @ rounded(layer.weight).T)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cdist(x + 10, x.flip(1) + 10),
        lambda x: torch.linalg.inv(x[:4]),
        lambda x: torch.linalg.lstsq(x, x.cos()).solution,
        lambda x: torch.linalg.cholesky(x[:4] * x[:4].T + 9 * torch.eye(4)),
    ],
    ids=["cdist", "inv", "lstsq", "cholesky"],
)
def test_the_option_leaves_distances_and_solves_in_float32(function):
    def with_gradient(x):
        y = function(x := x.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y.sin().sum(), x)

    x = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    exact, found = (decorate(with_gradient, precision=each)(x) for each in ("float32", "bfloat16"))
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(found, with_gradient(x), atol=1e-2, rtol=1e-2)
