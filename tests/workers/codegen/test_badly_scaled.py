"""A 3 x 3 convolution and its gradients give the plain sum, within its rounding, on any data."""

from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives.convolution import Conv
from dataflow.primitives.window import Window
from placement.schedule.program import Role
from tests.workers.codegen.contractions import convolutions, plain, pooled_convolutions
from tests.workers.codegen.harness import backend, cpu_device, run
from workers.backends.numpy import NumpyBackend
from workers.backends.opencl import OpenCLBackend
from workers.codegen.cpu import winograd
from workers.runtime.kept import keeping

SHAPES, SAME = ((2, 13, 12, 64), (3, 3, 64, 24)), Window((1, 1), "SAME")
KERNELS = ("convolution", "input's gradient", "filters' gradient")


def no_data(value, weight=0, channels=slice(None), columns=slice(None)):
    """A last row of no-data, under small last taps. The input's gradient turns its filters."""

    def spoil(images, other, kernel):
        images[:, -1, :, channels] = value
        if kernel == "convolution":
            other[2, :, channels, columns] *= weight
        elif kernel == "input's gradient":
            other[0, :, columns, channels] *= weight

    return spoil


def amid_zeros(images, other, kernel):
    images[:] = 0
    no_data(-9999)(images, other, kernel)


def lowest_float(images, other, kernel):
    images[0, 4:7, 3:6] = -3.4e38
    other *= 1e-4


def huge_over_zeros(images, other, kernel):
    images[:, ::3] = 0
    other[(slice(None), 3) if kernel == "filters' gradient" else 1] *= 1e6


def not_finite(images, other, kernel):
    images[0, 5, 5, 3], images[1, -1, -1, 7], images[1, 2, 2, 9] = np.inf, -np.inf, np.nan


SPOILERS = {
    "nothing": lambda *_: None,
    "-9999": no_data(-9999),
    "-1e9": no_data(-1e9),
    "under small taps": no_data(-1e9, 1e-4),
    "in one channel": no_data(-1e9, channels=5),
    "for one filter": no_data(-1e6, columns=17),
    "amid zeros": amid_zeros,
    "the lowest float": lowest_float,
    "huge weights over zeros": huge_over_zeros,
    "not finite": not_finite,
}


def normal(rng, case):
    return replace(case, arrays=[rng.standard_normal(x.shape, np.float32) for x in case.arrays])


def in_float64(kernel, arrays):
    contraction = kernel.body[0].primitive
    with np.errstate(invalid="ignore"):
        return contraction.evaluate(*(x.astype(np.float64) for x in arrays))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_winograd_gives_the_plain_sum(kernel, spoiler):
    rng = np.random.default_rng(0)
    case = normal(rng, plain(convolutions(rng, *SHAPES, SAME)[KERNELS.index(kernel)]))
    SPOILERS[spoiler](*case.arrays, kernel)
    assert "cpu_winograd" in backend("cpu").source(case.kernel)

    ((found,),) = run(backend("cpu"), [case])

    expected = in_float64(case.kernel, case.arrays)
    terms, is_finite = in_float64(case.kernel, map(np.abs, case.arrays)), np.isfinite(expected)
    np.testing.assert_array_equal(found[~is_finite], expected[~is_finite])
    assert (abs(found[is_finite] - expected[is_finite]) <= 1e-5 * terms[is_finite]).all()


def test_so_does_one_that_shares_its_kernel_with_a_pool():
    rng = np.random.default_rng(0)
    case = pooled_convolutions(rng, *SHAPES, SAME, "SAME")[0]
    images, filters = case.arrays[:2]
    images[:, 5], filters[1:] = -1e9, 0
    assert "cpu_winograd" in backend("cpu").source(case.kernel)
    found, expected = (run(x, [case])[0][0][:, :3] for x in (backend("cpu"), NumpyBackend()))
    np.testing.assert_allclose(found, expected, 1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
def test_ordinary_data_takes_the_fast_sum(kernel, monkeypatch):
    """The two sums round differently, so a guard that can never fire shows which was taken."""
    rng = np.random.default_rng(0)
    case = normal(rng, plain(convolutions(rng, *SHAPES, SAME)[KERNELS.index(kernel)]))
    case.arrays[0][case.arrays[0] < 0] = 0
    if kernel != "filters' gradient":
        case.arrays[1][rng.random(case.arrays[1].shape) < 0.5] = 0
    guarded = run(backend("cpu"), [case])
    for limit in "_MOST_CANCELLATION", "_MOST_GRADIENT_CANCELLATION":
        monkeypatch.setattr(winograd, limit, 2**60)
    unguarded = OpenCLBackend(cpu_device(), target=backend("cpu").target)
    assert unguarded.source(case.kernel) != backend("cpu").source(case.kernel)
    np.testing.assert_equal(guarded, run(unguarded, [case]))


def test_the_plain_sum_still_has_filters_that_were_packed_in_an_earlier_run(local_session):
    rng = np.random.default_rng(0)
    images, filters = (rng.standard_normal(shape, np.float32) for shape in SHAPES)
    no_data(-1e9)(images, filters, "convolution")
    x, stored = df.placeholder(df.float32, SHAPES[0]), df.Variable(filters.transpose(3, 2, 0, 1))
    y = df.nn.conv2d(x, df.transpose(stored, [2, 3, 1, 0]), 1, "SAME")[:, :-1]
    session = local_session(devices=[df.LogicalDevice("CPU")])
    expected = Conv(SAME).evaluate(np.float64(images), np.float64(filters))[:, :-1]
    for _ in range(2):
        np.testing.assert_allclose(session.run(y, {x: images}), expected, atol=2e-3)
    kept = keeping(session.plan(y, {x: images})._schedule.programs[0], lambda kernel: True)
    (launch,) = (kept.program.steps[at] for at in kept.packed)
    (read,) = (value for value in launch.inputs if value.type.shape == filters.shape)
    assert kept.skipped and kept.program.buffers[read.buffer].role is Role.KEPT
