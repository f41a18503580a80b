"""A script takes the decorator as its argument. The oracle is that script with no decorator."""

import warnings

import torch
from torch import nn

import dataflow as df

NUMPY = df.LogicalDevice("CPU", driver="numpy")


def decorate(fn=None, **options):
    return df.torch.function(fn, **{"devices": [NUMPY]} | options)


def agrees(script, tolerance=1e-4, **options):
    """Checks what the script gives or yields, and gives the functions that it decorated."""
    functions = []

    def decorator(fn, **own):
        functions.append(decorate(fn, **options | own))
        return functions[-1]

    def observed(decorator):
        torch.manual_seed(0)
        return [_frozen(x) for x in script(decorator)]

    expected = observed(lambda fn, **_: fn)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(traced again|lr_scheduler.step).*")
        actual = observed(decorator)
    assert expected and len(actual) == len(expected)
    for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        _compare(ours, theirs, tolerance, f"observation {at}")
    return functions


def _frozen(item):
    if isinstance(item, torch.Tensor):
        return item.detach().clone()
    if isinstance(item, dict):
        return {key: _frozen(x) for key, x in item.items()}
    if isinstance(item, list | tuple):
        return [_frozen(x) for x in item]
    return item.copy() if hasattr(item, "copy") else item


def _compare(ours, theirs, tolerance, where):
    assert type(ours) is type(theirs), where
    if isinstance(ours, dict):
        assert list(ours) == list(theirs), where
        for key in ours:
            _compare(ours[key], theirs[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(ours, list):
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            _compare(*pair, tolerance, f"{where}[{at}]")
    elif isinstance(ours, float) or hasattr(ours, "shape"):
        torch.testing.assert_close(
            ours, theirs, rtol=tolerance, atol=tolerance, msg=lambda text: f"{where}: {text}"
        )
    else:
        assert ours == theirs, where


def traces(function):
    return getattr(function, "_dataflow_function", function)._steps.count


def programs(function):
    """Each has plans of its own."""
    return len(function._steps.store.programs)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def batch(rows=5):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


def loss_of(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def asserting(loss):
    """It is here because pytest rewrites the assertions in a file of tests."""
    assert torch.isfinite(loss), "Diverged."


def step_of(model, optimizer):
    def step(x, y):
        loss = loss_of(model, x, y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def training(decorator, make=mlp, **options):
    model = make()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    return model, optimizer, decorator(step_of(model, optimizer), **options)
