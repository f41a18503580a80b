"""Each optimiser and scheduler of PyTorch's, against itself with no decorator."""

import math
from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as schedules

import dataflow as df
from tests.dataflow.torch.function.scripts import (
    agrees,
    batch,
    decorate,
    loss_of,
    mlp,
    programs,
    step_of,
    traces,
)

OPTIMISERS = [
    *(getattr(optim, name) for name in optim.__all__ if name[0].isupper()),
    partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    partial(optim.SGD, momentum=0.9, dampening=0.5),
    partial(optim.SGD, momentum=0.9, fused=True),
    partial(optim.Adam, amsgrad=True, maximize=True, foreach=True),
    partial(optim.AdamW, fused=True),
    partial(optim.Adagrad, fused=True, lr_decay=0.1),
    partial(optim.RMSprop, centered=True, momentum=0.5, foreach=True),
]
OPTIMISERS = [x for x in OPTIMISERS if x not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)]


def label(make):
    return getattr(make, "__name__", None) or " ".join([make.func.__name__, *make.keywords])


@pytest.mark.parametrize("make", OPTIMISERS, ids=label)
def test_an_optimiser_takes_one_trace_under_a_scheduler(make):
    def script(decorator):
        model = mlp()
        groups = [{"params": [model[0].weight]}, {"params": [model[2].weight], "lr": 0.01}]
        optimizer = make(groups, lr=0.03)
        scheduler = schedules.ExponentialLR(optimizer, 0.8)
        step = decorator(step_of(model.requires_grad_(False), optimizer))
        model[0].weight.requires_grad = model[2].weight.requires_grad = True
        for _ in range(8):
            yield step(*batch())
            scheduler.step()
        yield model.state_dict(), optimizer.state_dict()

    # Muon orthogonalises in bfloat16.
    (step,) = agrees(script, 1e-2 if make is optim.Muon else 1e-4)
    # RAdam changes its rule at the sixth step, and dampening spares the first.
    assert traces(step) == (2 if label(make) in ("RAdam", "SGD momentum dampening") else 1)


SCHEDULERS = {
    "one cycle": lambda x: schedules.OneCycleLR(x, 0.1, total_steps=9),
    "cyclic": lambda x: schedules.CyclicLR(x, 0.01, 0.1, 2),
    "warm-up from zero": lambda x: schedules.LambdaLR(x, lambda at: min(at / 3, 1)),
    "restarts": lambda x: schedules.CosineAnnealingWarmRestarts(x, 3),
    "plateau": lambda x: schedules.ReduceLROnPlateau(x, patience=0),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("make", [optim.AdamW, partial(optim.SGD, momentum=0.9)], ids=label)
def test_a_scheduler_causes_no_trace(name, make):
    def script(decorator):
        model = torch.nn.Linear(4, 3)
        optimizer = make(model.parameters(), lr=0.05)
        scheduler, step = SCHEDULERS[name](optimizer), decorator(step_of(model, optimizer))
        for _ in range(8):
            loss = step(*batch())
            scheduler.step(*[loss] * (name == "plateau"))
        yield model.state_dict(), optimizer.state_dict()

    (step,) = agrees(script)
    assert (traces(step), programs(step)) == (1, 1)


@pytest.mark.parametrize("how", ["scheduler", "by hand", "tensor"])
def test_the_rate_is_set_in_other_ways(how):
    def script(decorator):
        model = torch.nn.Linear(4, 3)
        optimizer = optim.Adam(model.parameters(), torch.tensor(0.1) if how == "tensor" else 0.1)
        scheduler, train = schedules.CosineAnnealingLR(optimizer, 20), step_of(model, optimizer)

        @decorator
        def step(x, y, rate):
            if how == "by hand":
                optimizer.param_groups[0]["lr"] = rate * 2
            loss, used = train(x, y), optimizer.param_groups[0]["lr"]
            if how == "scheduler":
                scheduler.step()
            return loss, used

        for number in range(12):
            yield step(*batch(), 0.1 / (1 + number) if how == "by hand" else 0)
            if how == "tensor":
                scheduler.step()
        yield model.state_dict()

    (step,) = agrees(script)
    assert traces(step) <= 4


class OwnAdam(optim.Optimizer):
    """As libraries write one: its state is made lazily, and its step count is an int."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=0, square=torch.zeros_like(p))
                state["step"] += 1
                state["square"].mul_(0.9).addcmul_(p.grad, p.grad, value=0.1)
                size = group["lr"] * math.sqrt(1 - 0.9 ** state["step"])
                p.addcdiv_(p.grad, state["square"].sqrt() + 1e-8, value=-size)


def test_an_optimiser_of_the_users_own_settles_on_a_trace():
    def script(decorator):
        model = torch.nn.Linear(4, 3)
        optimizer = OwnAdam(model.parameters())
        step = decorator(step_of(model, optimizer))
        for _ in range(12):
            yield step(*batch())
        yield model.state_dict(), optimizer.state_dict()

    (step,) = agrees(script)
    assert traces(step) <= 5


def test_a_step_takes_a_closure():
    def script(decorator):
        model = mlp()
        optimizer = optim.Adam(model.parameters(), 0.05)

        @decorator
        def step(x, y):
            def closure():
                optimizer.zero_grad()
                loss = loss_of(model, x, y)
                loss.backward()
                return loss

            return optimizer.step(closure)

        for _ in range(6):
            yield step(*batch())
        yield model.state_dict(), optimizer.state_dict()

    (step,) = agrees(script)
    assert traces(step) == 1


def test_lbfgs_takes_a_decorated_closure():
    def script(decorator):
        model, (x, y) = torch.nn.Linear(4, 3), batch(30)
        optimizer = optim.LBFGS(model.parameters(), max_iter=5)

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, x, y)
            loss.backward()
            return loss.detach()

        with pytest.raises(df.errors.UnimplementedError, match="Decorate the closure"):
            decorate(lambda: optimizer.step(closure))()
        yield optimizer.step(decorator(closure)), model.state_dict()

    (closure,) = agrees(script, 1e-3)
    assert traces(closure) == 1
