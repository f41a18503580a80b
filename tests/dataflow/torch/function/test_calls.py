"""Arguments, results, sizes, random numbers and refusals."""

import collections
import copy
import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import dataflow as df
from dataflow.errors import UnimplementedError
from dataflow.torch import internals
from tests.dataflow.torch.function.scripts import (
    NUMPY,
    agrees,
    asserting,
    batch,
    decorate,
    loss_of,
    mlp,
    traces,
    training,
)

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    values: torch.Tensor
    label: str


class Holder:
    def __init__(self, values):
        self.values = values


CONTAINERS = {
    "tuples": (lambda x: [(x, None), "text"], lambda x: x[0][0]),
    "namedtuple": (lambda x: Pair(2, x), lambda x: x.second),
    "dataclass": (lambda x: Record(x, "text"), lambda x: x.values),
    "defaultdict": (lambda x: collections.defaultdict(list, a=x), lambda x: x["a"]),
    "BatchEncoding": (lambda x: transformers.BatchEncoding({"ids": x}), lambda x: x.ids),
    "ModelOutput": (
        lambda x: transformers.modeling_outputs.CausalLMOutput(logits=x),
        lambda x: x.logits + x[0] - x["logits"],
    ),
    "object": (Holder, lambda x: x.values),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_goes_in_and_comes_out(name):
    pack, unpack = CONTAINERS[name]
    double = decorate(lambda *, given: pack(unpack(given) * 2))
    for rows in (2, 3, 4, 5):
        x = torch.randn(rows, 2)
        result = double(given=pack(x))
        assert type(result) is type(pack(x))
        torch.testing.assert_close(unpack(result), x * 2)
    assert traces(double) == (2 if name == "object" else 1)


def test_values_that_are_only_returned_may_be_read():
    def script(decorator):
        @decorator
        def measure(x):
            mean, best = x.mean(), x.argmax()
            numbers = mean.item(), float(mean) * 2, int(best), (mean > 0).item(), len(x.shape)
            derived = math.exp(mean.item()), mean.item() ** 2, max(mean.item(), 0.1), x.shape[0]
            return numbers, derived, x[0].tolist(), x.cpu().numpy(), tuple(x.max(0)), x.shape

        for rows in (3, 4, 5):
            yield measure(torch.randn(rows, 2) - 0.1)

    (measure,) = agrees(script)
    assert traces(measure) == 1


def test_arrays_are_converted_inside():
    def script(decorator):
        step = decorator(
            lambda x, y: torch.from_numpy(x).float() + torch.tensor(y, dtype=torch.int32)
        )
        for rows in (3, 4):
            yield step(np.arange(rows) / 2, np.arange(2 * rows)[::2])

    (step,) = agrees(script)
    assert traces(step) == 1


def test_results_are_the_callers_own():
    weight = torch.ones(3)
    step = decorate(lambda x: (weight.add_(x), weight.clone(), weight.clone()))
    first = step(torch.ones(3))
    first[1].zero_()
    step(torch.ones(3))
    assert [x.tolist() for x in (*first, weight)] == [[2] * 3, [0] * 3, [2] * 3, [3] * 3]
    assert {type(x) for x in first} == {torch.Tensor}
    x, step = torch.ones(2), decorate(lambda x: (x.clone(), torch.tensor([1.0, 1.0])))
    for _ in range(2):
        assert [each.add_(1).tolist() for each in step(x)] == [[2, 2]] * 2
    x.resize_(9)


def writes(a, b):
    a[1:, ::2] += b[:-1, 1::2]
    a.t()[0].zero_()
    b.view(-1)[::3].mul_(2)
    first, second = a.chunk(2, 1)
    first.copy_(second.sum(0))
    a.diagonal().fill_(7)
    b.unfold(1, 2, 2)[:, 1] -= 1
    made = torch.empty(0)
    torch.add(a, b, out=made)
    made.unsqueeze_(0).transpose_(1, 2)
    made[made > 1] = 0.5
    return made, a.as_strided((2, 2), (1, 2)) * 1


@pytest.mark.parametrize("layout", ["apart", "same", "overlapping", "strided"])
def test_writes_to_arguments_reach_the_caller(layout):
    def script(decorator):
        step = decorator(writes)
        for _ in range(2):
            whole = torch.randn(9, 4)
            yield step(
                *{
                    "apart": (whole[:4].clone(), whole[5:].clone()),
                    "same": (whole[:4],) * 2,
                    "overlapping": (whole[:4], whole[3:7]),
                    "strided": (whole[:4].clone().t(), whole[5:].clone()),
                }[layout]
            )
            yield whole

    agrees(script)


def test_an_argument_that_is_also_state_sees_its_writes():
    def script(decorator):
        total = torch.zeros(2, 3)
        step = decorator(lambda x: total.add_(1).sum() + x.sum())
        for _ in range(2):
            yield step(torch.ones(3)), step(total[0]), step(total)

    agrees(script)


def test_changes_to_a_container_reach_the_caller():
    def script(decorator):
        @decorator
        def step(given, log):
            given["twice"] = given.pop("x") * 2
            log.append(given["twice"].sum())
            return given

        for _ in range(2):
            given, log = {"x": torch.randn(3), "kept": [1]}, []
            yield step(given, log) is given, given, log

    (step,) = agrees(script)
    assert traces(step) == 1


def test_a_gradient_reaches_an_argument_and_what_it_came_from():
    def script(decorator):
        outside, inside, leaf = nn.Linear(4, 4), mlp(), torch.randn(5, 4, requires_grad=True)
        step = decorator(lambda x, y: loss_of(inside, x, y).backward())
        for _ in range(2):
            x, y = batch()
            step(outside(x), y)
            step(leaf, y)
        yield outside.weight.grad, inside[0].weight.grad, leaf.grad

    agrees(script)


def test_parameters_are_arguments():
    def script(decorator):
        first, second = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))

        @decorator
        def step(weight, x):
            (weight * x).square().sum().backward()
            weight.data -= 0.1 * weight.grad

        for weight in (first, second, second, first):
            step(weight, torch.randn(3))
        yield first, second, first.grad, second.grad

    agrees(script)


def test_a_number_that_changes_becomes_an_input():
    def script(decorator):
        step = decorator(lambda x, scale, count: x[:count] * scale if scale > 0 else -x)
        for number in range(2, 9):
            yield step(torch.randn(10), 0.5 * number - 2, number)

    (step,) = agrees(script)
    assert traces(step) <= 3


def test_a_position_that_changes_is_an_input_too():
    def script(decorator):
        cache = torch.zeros(2, 9, 3)

        @decorator
        def step(x, at):
            cache[:, at] = x
            return cache[None, ..., at - 1, :] + cache[1, at, at % 3] + x[x.shape[0] - 1]

        yield [step(torch.randn(2, 3), at) for at in range(1, 8)], cache

    (step,) = agrees(script)
    assert traces(step) == 2


def test_one_trace_serves_the_sizes_that_the_code_treats_alike():
    def script(decorator):
        table = nn.Embedding(9, 4).requires_grad_(False)

        @decorator
        def step(tokens, other):
            x = table(tokens) / math.sqrt(tokens.shape[1]) + torch.arange(tokens.size(1))[:, None]
            return (x.flatten(1) if tokens.shape[1] < 20 else x.sum(1)), other.sum() / len(
                other.T[:1]
            )

        for shape in ((3, 3), (2, 7), (9, 2), (4, 19), (4, 20), (5, 30), (1, 5), (1, 6)):
            yield step(torch.randint(9, shape), torch.ones(3, shape[0] + 2))

    (step,) = agrees(script)
    assert traces(step) == 3


def test_code_that_needs_plain_sizes_gets_them():
    def script(decorator):
        step = decorator(lambda x: x * {2: 1.0, 3: 5.0}[x.shape[0]] + isinstance(x.shape[0], int))
        yield step(torch.ones(2)), step(torch.ones(3))

    agrees(script)


@pytest.mark.parametrize(
    "how",
    [
        lambda taps: {"padding": "same"},
        lambda taps: {"padding": taps // 2},
        lambda taps: {"stride": taps},
        lambda taps: {"dilation": taps - 1},
    ],
)
def test_a_window_may_follow_from_a_size_that_changes(how):
    def script(decorator):
        convolve = decorator(lambda x, w: nn.functional.conv1d(x, w, **how(w.shape[2])))
        return [convolve(torch.randn(2, 3, 30), torch.randn(4, 3, taps)) for taps in (3, 5)]

    agrees(script)


def test_pythons_own_functions_fix_no_size():
    def script(decorator):
        step = decorator(lambda x: x.view(len(x), -1) / float(x.shape[0]) + int(x.size(0)))
        yield [step(torch.ones(rows, 2)) for rows in range(2, 5)]

    (step,) = agrees(script)
    assert traces(step) == 1


def test_one_trace_of_a_convolution_serves_every_batch_size():
    def script(decorator):
        step = decorator(nn.Conv2d(2, 3, 3).requires_grad_(False))
        yield [
            step(torch.randn(rows, 2, side, side)) for rows, side in ((40, 20), (8, 20), (2, 20))
        ]
        assert not hasattr(step, "session") or traces(step) == 1
        yield [step(torch.randn(3, 2, side, side + 1)) for side in (5, 6, 9)]

    (step,) = agrees(script)
    assert traces(step) == 2


def test_it_is_called_under_torch_compile():
    step = decorate(lambda x: x * 2)
    assert torch.compile(lambda x: step(x) + 1, backend="eager")(torch.ones(2)).tolist() == [3, 3]


def test_a_shape_may_follow_from_the_data():
    def script(decorator):
        weight = torch.ones(3, requires_grad=True)

        @decorator
        def step(x, y):
            (x[y > 0] * weight).square().mean().backward()
            return x[y <= 0], y.nonzero()

        for rows in (6, 9):
            yield step(torch.randn(rows, 3), torch.randn(rows)), weight.grad

    agrees(script)


def test_python_branches_on_a_counter():
    def script(decorator):
        count, is_ready, total = torch.tensor(0), torch.tensor([False]), torch.zeros(2)

        @decorator
        def step(x):
            if not is_ready:
                total.copy_(x * 10)
                is_ready.fill_(True)
            count.add_(1)
            return total.add_(x * count) * 1 if count % 3 else total.neg_() * 1

        for number in range(9):
            yield step(torch.randn(2))
            if number == 4:
                count.zero_()
        yield count, is_ready

    (step,) = agrees(script)
    assert traces(step) == 3


def test_python_branches_on_the_batch():
    def script(decorator):
        model = mlp()

        @decorator
        def step(x, y):
            if y.max() >= 3:
                raise ValueError("No such class.")
            kept = (y >= 0).nonzero()
            if kept.size(0) == 0 or not x.t().flatten().any():
                return torch.zeros(())
            loss = loss_of(model, x[kept[:, 0]], y[kept[:, 0]])
            loss.backward()
            return loss.detach() + sum(range(y[0] + 1))

        for labels in ([0, 1], [-1, -1], [0, -1, 2], [2, 1], [-1, -1, -1]):
            yield step(torch.randn(len(labels), 4), torch.tensor(labels))
        with pytest.raises(ValueError, match="No such class"):
            step(torch.ones(2, 4), torch.tensor([0, 3]))
        yield step(torch.zeros(2, 4), torch.tensor([0, 1])), model[0].weight.grad

    agrees(script)


def raising(loss):
    if not math.isfinite(loss.item()) or loss > 1e9:
        raise FloatingPointError("Diverged.")


@pytest.mark.parametrize(
    ("check", "error"), [(asserting, AssertionError), (raising, FloatingPointError)]
)
def test_a_check_of_the_loss_raises_its_own_error(check, error):
    def script(decorator):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())

        @decorator
        def step(x, y):
            loss = loss_of(model, x, y)
            check(loss)
            loss.backward()
            optimizer.step()

        for _ in range(2):
            step(*batch())
            with pytest.raises(error, match="Diverged"):
                step(torch.full((5, 4), math.nan), batch()[1])
        yield model.state_dict(), optimizer.state_dict()

    agrees(script)


def test_an_error_that_shows_a_tensor_is_raised_as_itself():
    step = decorate(lambda x: torch.distributions.Normal(0, x * WEIGHT, True).entropy())
    with pytest.raises(ValueError, match="Expected parameter scale"):
        step(-torch.ones(3))


def test_strides_count_from_the_start_of_an_arguments_memory():
    def script(decorator):
        step, whole = decorator(lambda x: x.as_strided((2, 2), (1, 2), 10) * 1), torch.arange(20.0)
        yield step(whole[5:15]), step(whole), step(whole[2:])

    agrees(script)


def test_random_numbers_follow_the_seed_on_any_devices():
    def noise(x):
        return nn.functional.dropout(x), torch.randn_like(x), torch.empty_like(x).uniform_()

    mirrored = decorate(noise, devices=[NUMPY] * 2, strategy=df.distribute.MirroredStrategy())
    one, runs = decorate(noise), []
    for step, seed in ((one, 1), (one, 1), (mirrored, 1), (one, 2)):
        torch.manual_seed(seed)
        runs.append(torch.stack([*step(torch.ones(7, 9)), *step(torch.ones(7, 9))]))
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])
    assert not any(map(torch.equal, [*runs[0], *runs[0][:3]], [*runs[3], *runs[0][3:]]))


def test_a_generator_of_the_users_own_decides_its_numbers(tmp_path):
    generator = torch.Generator().manual_seed(1)
    step = decorate(lambda x: x + torch.randn(x.shape, generator=generator))
    step.save(tmp_path / "step")
    first, second, state = step(torch.zeros(4)), step(torch.zeros(4)), torch.get_rng_state()
    generator.manual_seed(1)
    assert torch.equal(step(torch.zeros(4)), first) and not torch.equal(first, second)
    step.restore(tmp_path / "step")
    assert torch.equal(step(torch.zeros(4)), first) and torch.equal(state, torch.get_rng_state())


def test_python_branches_on_a_random_number():
    @decorate
    def step(x):
        chance = torch.rand([])
        return (x * 0 if chance < 0.25 else x), chance

    draws = [step(torch.ones(1)) for _ in range(200)]
    assert all(kept == (chance >= 0.25) for kept, chance in draws)
    assert 125 < sum(kept for kept, _ in draws) < 175 and traces(step) == 2


class Trainer:
    def __init__(self, decorator):
        self.model, _, self.inner = training(decorator)

    def step(self, x, y):
        return self.inner(x, y) + self.inner(x, y)


def test_methods_and_nested_functions():
    def script(decorator):
        kind = type("Decorated", (Trainer,), {"step": decorator(Trainer.step)})
        first, second, bound = kind(decorator), kind(decorator), decorator(Trainer(decorator).step)
        for _ in range(2):
            yield (
                first.step(*batch()),
                second.step(*batch()),
                bound(*batch()),
                first.inner(*batch()),
            )

    agrees(script)


def test_a_model_with_a_decorated_forward_is_copied_whole():
    model, x = mlp().requires_grad_(False), torch.ones(2, 4)
    model.forward = decorate(model.forward)
    before = model(x)
    other = copy.deepcopy(model)
    other[2].bias += 1
    torch.testing.assert_close((model(x), other(x)), (before, before + 1))
    wrapped = pickle.loads(pickle.dumps(decorate(mlp())))
    assert len(list(wrapped.parameters())) == 4 and wrapped(x).shape == (2, 3)


def test_arrays_that_are_stored_are_numpys():
    stored = []
    step = decorate(lambda x: stored.append((x + 1).numpy()))
    step(torch.zeros(2)), step(torch.ones(2))
    assert [type(x) for x in stored] == [np.ndarray] * 2 and np.sum(stored) == 6


def test_a_check_of_the_batch_that_shows_a_tensor_raises_its_own_error():
    step = decorate(lambda x: torch.distributions.Normal(0, x * 2, validate_args=True).entropy())
    with pytest.raises(ValueError, match="scale"):
        step(-torch.ones(3))


WEIGHT, LAZY, GENERATOR = torch.ones(3), nn.LazyLinear(2), torch.Generator()


def swallowed(x):
    try:
        return x if x @ WEIGHT > 0 else -x
    except RuntimeError:
        return x


def scaled(x):
    scaler, weight = torch.amp.GradScaler("cpu"), x.requires_grad_()
    scaler.scale(weight @ WEIGHT).backward()
    scaler.step(torch.optim.SGD([weight]))


REFUSED = [
    (lambda x: x if (x @ WEIGHT).item() > 0 else -x, "torch.where"),
    (lambda x: [x for _ in range(int(x @ WEIGHT))], "torch.where"),
    (swallowed, "torch.where"),
    (lambda x: np.sqrt(x.numpy()), "NumPy"),
    (lambda x: np.asarray(x), "elements"),
    (lambda x: torch.ones(2, device="meta"), "Leave tensors on the CPU"),
    (lambda x: LAZY(x), "lazy module"),
    (lambda x: torch.cond(x @ WEIGHT > 0, torch.sin, torch.cos, (x,)), "ordinary operators"),
    (lambda x: GENERATOR.manual_seed(1), "seed it outside"),
    (lambda x: x.cuda(), "CUDA|on cuda"),
    (scaled, "GradScaler"),
]


@pytest.mark.parametrize(("fn", "advice"), REFUSED)
def test_a_refusal_has_the_line_and_the_way_out(fn, advice):
    with pytest.raises(UnimplementedError, match=advice) as caught:
        decorate(fn)(torch.ones(3))
    lines = {line for *_, line in fn.__code__.co_lines()}
    assert any(f"test_calls.py:{line}" in str(caught.value) for line in lines)


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda x: x.to(torch.float8_e5m2), "Use float32"),
        (torch.Tensor.to_sparse, "dense"),
        (lambda x: x.to("meta"), "CPU"),
    ],
)
def test_an_argument_that_no_device_takes_is_refused(change, advice):
    step = decorate(lambda x: x + 1)
    step(torch.ones(2))
    with pytest.raises(UnimplementedError, match=f"An argument .*{advice}"):
        step(change(torch.ones(2)))


def test_a_check_of_a_value_fails_the_run():
    total = torch.zeros(1)

    @decorate
    def step(x):
        torch._check_tensor_all(x > 0)
        total.add_(x.sum())

    step(torch.ones(2))
    with pytest.raises(df.errors.InvalidArgumentError):
        step(-torch.ones(2))
    assert total == 2


def test_bad_options_are_refused_at_once():
    with pytest.raises(TypeError, match="no option 'device'"):
        df.torch.function(device=2)
    with pytest.raises(TypeError, match="takes a callable"):
        df.torch.function(2)


def test_arithmetic_on_sizes_is_done_once_for_equal_layers(monkeypatch):
    def products(layers):
        model, done = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))), []
        with monkeypatch.context() as patch, torch.no_grad():
            real, x = internals.SymNode.mul, torch.randn(3, 5, 4)
            patch.setattr(internals.SymNode, "mul", lambda *pair: done.append(1) or real(*pair))
            torch.testing.assert_close(decorate(model)(x), model(x))
        return len(done)

    assert products(6) == products(3)
    monkeypatch.setenv("DATAFLOW_DISABLE", "trace_memos")
    assert products(6) > products(3)
