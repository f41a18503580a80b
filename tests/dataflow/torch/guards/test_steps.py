"""Python values and effects in real steps, with the decorator and without it."""

import copy
import dataclasses
import functools
import logging
import math
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dataflow as df

NUMPY = [df.LogicalDevice("CPU", driver="numpy")]
SCRIPTS = {}


def script(most):
    """A script gives what it computed. Its one decorated function may take `most` traces."""
    return lambda run: SCRIPTS.setdefault(run.__name__, (run, most))


def parts():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1), torch.randn(12, 5, 3)


def descend(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@script(3)
def annealed_weight(decorate):
    (model, optimizer, batches), config = parts(), types.SimpleNamespace(weights={"l2": 0.0})
    step = decorate(lambda x: descend(optimizer, config.weights["l2"] * model(x).square().mean()))
    losses = []
    for at, x in enumerate(batches):
        config.weights["l2"], config.at = np.cos(at / 10), at
        losses.append(step(x))
    return losses


@script(3)
def warm_up_by_a_counter_outside(decorate):
    (model, optimizer, batches), at = parts(), 0
    step = decorate(lambda x: descend(optimizer, model(x).square().mean() * (at / 20)))
    losses = []
    for at in range(12):
        losses.append(step(batches[at]))
    return losses


@script(12)
def number_that_cannot_be_an_input(decorate):
    box, results = types.SimpleNamespace(), []
    step = decorate(lambda x: x * (box.scale if isinstance(box.scale, float) else -1))
    named = decorate(lambda x: x * {"k0": 1, "k3": 2, "k5": 3}.get(f"k{box.index}", 0))
    for box.index in range(6):
        box.scale = box.index / 2
        results += [step(torch.ones(2)), named(torch.ones(2))]
    return results


@script(12)
def number_that_goes_through_math(decorate):
    box = types.SimpleNamespace()
    step = decorate(lambda x: x * math.cos(box.angle) + float(np.exp(box.angle)))
    return [step(torch.ones(2)) for box.angle in (0.1, 0.2, 0.3, 0.4, 0.5)]


@script(3)
def accumulation_by_a_counter_inside(decorate):
    model, optimizer, batches = parts()
    model.steps = 0

    @decorate
    def step(x):
        model(x).square().mean().backward()
        model.steps += 1
        if model.steps % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    for x in batches:
        step(x)
    return model.steps, model.state_dict()


@script(1)
def bookkeeping(decorate):
    model, optimizer, batches = parts()
    log = types.SimpleNamespace(losses=[], numbers=[], total=0.0, rows=0, last=None)

    @decorate
    def step(x):
        loss = descend(optimizer, model(x).square().mean())
        log.losses.append(loss)
        log.numbers.append({"loss": loss.item(), "shape": x.shape})
        log.total += loss.item()
        log.rows += x.shape[0]
        log.last = x

    for at, x in enumerate(batches):
        step(x[: 2 + at % 3])
    return vars(log)


@script(4)
def total_in_a_tensor(decorate):
    (model, optimizer, batches), totals, total = parts(), [], 0

    @decorate
    def step(x):
        nonlocal total
        total = total + descend(optimizer, model(x).square().mean())

    for x in batches:
        step(x)
        totals.append(total)
    return totals


@script(4)
def recurrent_state(decorate):
    cell, results = nn.LSTMCell(3, 4), []
    cell.state = None

    @decorate
    def step(x):
        cell.state = tuple(part.detach() for part in cell(x, cell.state))
        return cell.state[0].sum()

    for at, x in enumerate(torch.randn(12, 5, 3)):
        cell.state = None if at == 8 else cell.state
        results.append(step(x))
    return results, cell.state


@script(2)
def hooks_that_store_activations(decorate):
    (model, optimizer, batches), by_name, listed, seen = parts(), {}, [], []
    model[0].register_forward_hook(lambda module, x, y: by_name.update(first=y))
    model[1].register_forward_hook(lambda module, x, y: listed.append(y))

    @decorate
    def step(x):
        listed.clear()
        loss = model(x).square().mean() + sum(y.abs().mean() for y in (*by_name.values(), *listed))
        descend(optimizer, loss)

    for x in batches:
        step(x)
        seen.append([by_name["first"].detach(), *(y.detach() for y in listed)])
    return seen


@script(1)
def scheduler_inside(decorate):
    model, optimizer, batches = parts()
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    @decorate
    def step(x):
        loss = descend(optimizer, model(x).square().mean())
        scheduler.step()
        plateau.step(loss)

    for x in batches:
        step(x)
    return model.state_dict(), scheduler.get_last_lr(), plateau.best


@script(3)
def rate_set_inside(decorate):
    model, optimizer, batches = parts()

    @decorate
    def step(x):
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
        descend(optimizer, model(x).square().mean())

    for x in batches:
        step(x)
    return model.state_dict(), optimizer.param_groups[0]["lr"]


@script(2)
def array_changed_in_place(decorate):
    weights, results = np.ones(3, np.float32), []
    step = decorate(lambda x: x * torch.from_numpy(weights) + torch.tensor(weights))
    for value in (1, 2, 2):
        weights[1] = value
        results.append(step(torch.ones(3)))
    return results


@script(2)
def lazy_state_with_methods_that_refer_to_it(decorate):
    class Meter:
        def __init__(self):
            self.total = torch.zeros(())
            self.add = functools.partial(lambda add, x: add(x.sum()), self._add)

        def _add(self, x):
            self.total += x

    meters = {}

    @decorate
    def step(x):
        if "sum" not in meters:
            meters["sum"] = Meter()
        meters["sum"].add(x)

    for x in torch.randn(4, 3):
        step(x)
    return meters["sum"].total


@script(1)
def closures_left_behind(decorate):
    readers = []

    @decorate
    def step(x):
        doubled = 2 * x
        readers.append(lambda: doubled)

    for x in torch.randn(3, 3):
        step(x)
    return [read() for read in readers]


@script(1)
def variable_that_is_first_assigned_inside(decorate):
    @decorate
    def step(x):
        nonlocal last
        last = x + 1

    step(torch.ones(2))
    step(torch.zeros(2))
    last = last  # noqa: F821
    return last


@script(1)
def class_and_hook_made_inside(decorate):
    model, optimizer, batches = parts()

    @decorate
    def step(x):
        class Halved(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 1)
            backward = staticmethod(lambda context, gradient: gradient / 2)

        with model[1].register_forward_hook(lambda module, x, y: y * 2):
            return descend(optimizer, Halved.apply(model(x)).square().mean())

    return [step(x) for x in batches], len(model[1]._forward_hooks)


@script(3)
def arguments_that_the_step_changes(decorate):
    @dataclasses.dataclass
    class Progress:
        steps: int
        owner: nn.Module

    @decorate
    def step(progress, x):
        progress.steps += 1
        progress.owner.steps += progress.owner.stride
        return x + progress.steps

    progress = Progress(0, nn.Identity())
    progress.owner.steps, progress.owner.stride = 0, 2
    return [step(progress, x) for x in torch.ones(5, 2)], progress.steps, progress.owner.steps


@script(3)
def torchscript_module(decorate):
    model, results = torch.jit.script(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))), []
    step, x = decorate(lambda x: model(x).detach()), torch.randn(5, 3)
    for training in (True, False, False, True):
        model.train(training)
        results.append(step(x))
    next(model.children()).weight = torch.ones(4, 3).tril()
    return results, step(x)


@script(4)
def surgery(decorate):
    (model, _, batches), results = parts(), []
    step = decorate(lambda x: model(x).detach())
    for change in (
        lambda: None,
        lambda: setattr(model[0], "weight", nn.Parameter(torch.ones(4, 3))),
        lambda: model.__setitem__(1, nn.ReLU()),
        lambda: nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Tanh()),
    ):
        change()
        results.append(step(batches[0]))
    return results


@pytest.mark.filterwarnings("ignore:.*traced again")
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_computes_the_same_with_the_decorator(name):
    (run, most), functions = SCRIPTS[name], []

    def decorate(function):
        functions.append(df.torch.function(function, devices=NUMPY))
        return functions[-1]

    expected = run(lambda function: function)
    torch.manual_seed(0)
    assert_close(run(decorate), expected, atol=1e-5, rtol=1e-4)
    assert sum(function._steps.count for function in functions) <= most


def test_with_its_switch_off_a_changing_number_stays_a_constant(monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "varying_inputs")
    box = types.SimpleNamespace()
    step = df.torch.function(lambda x: x * box.scale, devices=NUMPY)
    with pytest.warns(UserWarning, match=r"box\.scale keeps changing"):
        assert [step(torch.ones(())).item() for box.scale in range(8)] == list(range(8))


def test_tensors_are_printed_and_logged_as_they_were_at_that_point(capsys, caplog):
    weight = torch.zeros(2)

    @df.torch.function(devices=NUMPY)
    def step(x):
        print("before", weight, x.sum().item(), x.shape[0])
        weight.add_(1)
        logging.warning("after %.1f", weight.sum().item())

    step(torch.ones(2))
    step(torch.ones(3))
    printed = "before tensor([0., 0.]) 2.0 2\nbefore tensor([1., 1.]) 3.0 3\n"
    logged = [record.message for record in caplog.records if record.name == "root"]
    assert (capsys.readouterr().out, logged) == (printed, ["after 2.0", "after 4.0"])


@pytest.mark.parametrize(
    "show",
    [
        lambda x: print(f"{x.sum().item():.3f}"),
        lambda x: print(f"{x.sum().item()}"),
        lambda x: print("%.2f" % x.sum().item()),  # noqa: UP031
        lambda x: "loss " + str(x.sum().item()),
    ],
)
def test_text_made_of_a_value_is_refused(show, capsys):
    with pytest.raises(df.errors.UnimplementedError, match=r"test_steps\.py:\d+: .*formats"):
        df.torch.function(show, devices=NUMPY)(torch.ones(2))
    assert capsys.readouterr().out == ""


def test_text_made_of_a_size_is_right(capsys):
    step = df.torch.function(lambda x: print(f"{x.shape[0]:3d} of {x.shape}"), devices=NUMPY)
    step(torch.ones(2))
    step(torch.ones(3))
    assert capsys.readouterr().out == "  2 of torch.Size([2])\n  3 of torch.Size([3])\n"


def test_a_torchscript_module_that_counts_its_calls_is_refused():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x + self.calls

    model = torch.jit.script(Counting())
    with pytest.raises(df.errors.UnimplementedError, match="changes an attribute of a TorchScript"):
        df.torch.function(lambda x: model(x), devices=NUMPY)(torch.ones(2))


def test_a_refusal_and_a_plan_leave_everything_as_it_was():
    (model, optimizer, batches), losses, noisy = parts(), [], True
    before = copy.deepcopy(model.state_dict())

    @df.torch.function(devices=NUMPY)
    def step(x):
        losses.append(descend(optimizer, model(x).square().mean()))
        model.eval()
        return noisy and random.random()

    with pytest.raises(df.errors.UnimplementedError, match="random number"):
        step(batches[0])
    noisy = False
    step.plan(batches[0])
    assert (losses, model.training) == ([], True)
    assert_close(model.state_dict(), before)
    step(batches[0])
    assert (len(losses), model.training) == (1, False)


def test_a_generator_that_the_step_seeds_follows_its_seed():
    @df.torch.function(devices=NUMPY)
    def draw(seed):
        generator = torch.Generator().manual_seed(int(seed.sum()))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(seed.sum()))
            forked = torch.rand(100)
        return forked, torch.rand(100, generator=generator), torch.rand(100, generator=generator)

    (forked, first, second), again, other = (draw(torch.tensor([x, 1])) for x in (5, 5, 6))
    assert torch.equal(first, forked) and torch.equal(first, again[1])
    assert not torch.equal(first, second) and not torch.equal(first, other[1])
    assert abs(first.mean() - 0.5) < 0.1
