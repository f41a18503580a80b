"""Our own decompositions, where the samples of PyTorch's database do not reach them."""

import pytest
import torch
from torch.nn import functional

import dataflow as df
from dataflow.torch.ops.composed import grouped_mm
from tests.dataflow.torch.converting import check

WITH_GRADIENTS = {
    "shrinks": lambda x, y: functional.softshrink(x) + functional.hardshrink(x),
    "weight norm": lambda x, y: torch._weight_norm(x, y[:, :1].contiguous(), 0),
    "weight norm by columns": lambda x, y: torch._weight_norm(x, y[:1], 1),
    "distances": lambda x, y: [torch.cdist(x, y, p) for p in (0.5, 1, 2, torch.inf)],
    "pairs": lambda x, y: torch.pdist(x, 3),
    "bilinear": lambda x, y: functional.bilinear(x, y, x[:2, :, None] * y[:2, None]),
    "pseudo-inverse": lambda x, y: torch.linalg.pinv(x),
}


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_values_and_gradients(name):
    torch.manual_seed(0)
    x, y = torch.randn(4, 3), torch.randn(4, 3)
    check(WITH_GRADIENTS[name], x, y, gradients=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length", [1, 6, 7])
def test_windows_and_frequencies(length):
    windows = (
        torch.bartlett_window,
        torch.blackman_window,
        torch.hamming_window,
        torch.kaiser_window,
    )

    def function():
        steps = torch.fft.fftfreq(length, 0.5), torch.fft.rfftfreq(length, dtype=torch.float64)
        return steps, [(f(length), f(length, False)) for f in windows]

    check(function)


@pytest.mark.parametrize("shapes", [((8, 4), (3, 4, 4)), ((4, 8), (8, 4)), ((3, 4, 4), (4, 8))])
def test_grouped_products(shapes):
    a, b, ends = *map(torch.randn, shapes), torch.tensor([4, 4, 8], dtype=torch.int32)
    torch.testing.assert_close(grouped_mm(a, b, ends), torch._grouped_mm(a, b, ends))


@pytest.mark.parametrize("driver", [None, "gels"])
def test_least_squares(driver):
    def function(a, b):
        return tuple(torch.linalg.lstsq(a, b, driver=driver))

    a, b = torch.randn(5, 3), torch.randn(5, 2)
    ours = df.torch.function(function, devices=[df.LogicalDevice("CPU", driver="numpy")])
    torch.testing.assert_close(ours(a, b), function(a, b), atol=1e-4, rtol=1e-4)
