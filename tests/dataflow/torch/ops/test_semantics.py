"""Where PyTorch differs from NumPy or from us: promotion, corner values, indices and views."""

import itertools
import math

import pytest
import torch

import dataflow as df
from tests.dataflow.torch.converting import check, converted

inf, nan = math.inf, math.nan
FLOATS = torch.tensor([0, -0.0, 1, -1, 0.5, -2.5, 3, 0.1, 1e-30, 8, 1000, inf, -inf, nan])
INTEGERS = torch.tensor([1, -1, 2, -3, 7, 100, -128])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_operands_are_promoted_as_in_pytorch():
    kinds = torch.bool, torch.uint8, torch.int32, torch.float16, torch.float64
    vectors = [torch.tensor([0, 1.5, 200]).to(dtype) for dtype in kinds]
    tensors = vectors + [x[1] for x in vectors]

    def function(*given):
        pairs = itertools.product(given[:5], (*given, True, -3, 1.4999))
        return [(x + y, x < y, x.new_ones(3).where(x == y, y)) for x, y in pairs]

    check(function, *tensors)


UNARY = """
    abs ceil digamma erfinv exp2 floor frac frexp log10 log2 logit neg reciprocal round rsqrt sign
    signbit sinc sqrt trunc isfinite nan_to_num
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_corner_values_of_one_operand(dtype, local_session):
    functions = [getattr(torch, x) for x in UNARY.split()]
    functions += [torch.special.erfcx, torch.special.ndtri]
    check(lambda x: [f(x) for f in functions], FLOATS.to(dtype), session=local_session())


@pytest.mark.parametrize("values", [FLOATS, INTEGERS, INTEGERS.to(torch.int8)], ids=str)
def test_corner_values_of_two_operands(values, local_session):
    names = "copysign floor_divide fmax fmin fmod maximum pow remainder true_divide xlogy"
    names += " hypot nextafter" * values.is_floating_point()

    def function(x, y):
        return [getattr(torch, name)(x, y) for name in names.split()], x.div(
            y, rounding_mode="trunc"
        )

    pairs = torch.cartesian_prod(values, values).T.contiguous()
    check(function, pairs[0].clone(), pairs[1].clone(), session=local_session())


def test_zeros_keep_their_signs():
    def function(x):
        return [
            y.signbit() for y in (-x, x.trunc(), x.sign(), x % -1, x.fmod(1), x // 7, x.round())
        ]

    check(function, torch.tensor([0, -0.0, 0.3, -0.3, 2, -2]))


def test_logarithms_are_exact_at_the_powers_of_their_bases(local_session):
    powers = torch.tensor([10.0**k for k in range(11)]), 2.0 ** torch.arange(-120, 120)
    check(lambda x, y: (x.log10(), y.log2()), *powers, session=local_session(), rtol=0, atol=0)


def test_ties_and_nans_are_ordered_as_in_pytorch():
    def function(x):
        ordered = [x.sort(stable=True, dim=1, descending=way) for way in (False, True)]
        picked = x.max(1), x.min(1), x.median(1), x.nanmedian(1), x.cummax(1), x.cummin(1)
        return ordered, picked, x[:1].mode(1), torch.bucketize(x, torch.tensor([0.0, 1, 1, 2]))

    check(function, torch.tensor([[1, 0, 1, -0.0, 2, 2], [2, nan, 1, nan, -inf, 1]]))


def test_a_long_running_maximum(local_session):
    check(lambda x: x.cummax(0), torch.randn(50_000).cumsum(0), session=local_session())


ROWS = torch.tensor([2, -1, 0, 2])
KEYS = {
    "adjacent": lambda i: (slice(None), i, i[:, None]),
    "apart": lambda i: (i, slice(None), i),
    "each row": lambda i: (torch.arange(4), i),
    "each row, apart": lambda i: (torch.arange(4)[:, None], slice(None), i),
    "some rows": lambda i: (torch.arange(1), i),
    "mask": lambda i: (i > 0,),
    "inner mask": lambda i: (slice(None), i[:3] > 0),
    "mask and index": lambda i: (i > 0, i[:1]),
}


@pytest.mark.parametrize("name", KEYS)
def test_subscripts_read_write_and_add(name):
    def function(x, i):
        key, written = KEYS[name](i), x.clone()
        written[key] = -1.0
        return x[key], written

    check(function, torch.randn(4, 3, 5), ROWS, gradients=True)


@pytest.mark.parametrize("count", [1, 3, 12])
def test_scatters_with_repeated_indices(count):
    def function(x, index, source):
        reduced = [
            x.scatter_reduce(1, index, source, way, include_self=keeps)
            for way in ("sum", "prod", "mean", "amax", "amin")
            for keeps in (True, False)
        ]
        return reduced, x.scatter(1, index, source), x.scatter(1, index, 7), x.gather(1, index)

    for rows in 3, 2:
        check(function, torch.randn(3, 4), torch.randint(4, (rows, count)), torch.randn(3, 13))


OUTSIDE = {
    "subscript": lambda x, i: x[i + 4],
    "negative subscript": lambda x, i: x[torch.arange(1), i - 5],
    "index_select": lambda x, i: x.index_select(0, i - 1),
    "gather": lambda x, i: x.gather(1, i[None] - 1),
    "scatter": lambda x, i: x.scatter(1, i[None] + 4, 1.0),
    "index_put": lambda x, i: x.index_put((i + 4,), x[0]),
    "index_add": lambda x, i: x.index_add(0, i + 4, x[:1]),
    "take": lambda x, i: x.take(i + 16),
    "long range": lambda x, i: x[torch.arange(5)],
    "short source": lambda x, i: x.masked_scatter(x == 0, x[0]),
    "integer division": lambda x, i: 1 // i,
    "singular": lambda x, i: torch.linalg.inv(x),
    "indefinite": lambda x, i: torch.linalg.cholesky(x),
    "no weights": lambda x, i: torch.multinomial(x, 1),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_run_fails_where_pytorch_raises(name):
    arguments = torch.zeros(4, 4), torch.tensor([0])
    with pytest.raises((RuntimeError, IndexError)):
        OUTSIDE[name](*arguments)
    with pytest.raises(df.errors.InvalidArgumentError):
        converted(OUTSIDE[name], *arguments)(*arguments)


def test_a_strided_view_reads_the_memory_of_its_own_base():
    def function(x):
        around = x.T[1:].as_strided((2, 3), (1, 2)), x[2].as_strided((4,), (3,), 1)
        copies = x.T.contiguous(), x[1:].clone(), x.T.clone()
        written = (y.as_strided_scatter(x[0, :2], (2,), (3,), 1) for y in (*copies, x[1:], x.T))
        return around, [y.as_strided((2, 2), (3, 2), 1) for y in copies], list(written)

    x, devices = torch.randn(3, 4), [df.LogicalDevice("CPU", driver="numpy")]
    torch.testing.assert_close(df.torch.function(function, devices=devices)(x), function(x))


def test_a_position_that_changes_is_looked_up_by_one_plan():
    def function(x, at):
        written = x.clone()
        written[:, at : at + 2] = 0
        written.select(1, at).add_(1)
        return x[:, at : at + 2], x.select(1, at), written

    x, devices = torch.randn(3, 12), [df.LogicalDevice("CPU", driver="numpy")]
    ours, plans = df.torch.function(function, devices=devices), []
    for at in range(2, 9):
        torch.testing.assert_close(ours(x, at), function(x, at))
        plans.append(ours.plan(x, at)._schedule)
    assert all(plan is plans[2] for plan in plans[2:])


def test_sizes_that_depend_on_the_data():
    def function(x):
        distinct = x.unique(return_inverse=True, return_counts=True), x.unique(dim=-1)
        return distinct, x.nonzero(), x[x > 0].sum(), x[0].repeat_interleave(x[1]), x[0].bincount()

    ours = check(function, torch.tensor([[2, 0, 2], [1, 3, 1]]))
    assert ours(torch.zeros(2, 3, dtype=torch.int64))[0].tolist() == [0]


def test_complex_rotation_and_fourier_transforms():
    def function(x, angles):
        turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.polar(angles**2, angles)
        spectrum = torch.fft.rfft2(x, norm="ortho")
        return (
            torch.view_as_real(turned),
            torch.fft.irfft2(spectrum.conj() * spectrum),
            spectrum.abs(),
        )

    check(function, torch.randn(3, 6), torch.randn(3), gradients=True)


def test_integers_among_complex_numbers_have_no_imaginary_part():
    def function(z, i):
        return torch.cat([z, i]), i.cumsum(0, dtype=z.dtype), z[i], z * i

    check(function, torch.randn(3, dtype=torch.complex64), torch.tensor([1, 2, 0]))


def test_empty_tensors_and_scalars():
    def function(empty, scalar):
        totals = empty.sum(0), empty.mean(0), empty.prod(), empty.T @ empty, empty.long() // 0
        picked = scalar.max(0), scalar.sort(), scalar.cumsum(-1), scalar.flip(0), scalar.var()
        return totals, picked, torch.cat([empty, empty.flatten(), scalar.expand(1, 3)])

    with pytest.warns(UserWarning, match="degrees of freedom"):
        check(function, torch.ones(0, 3), torch.tensor(2.0))
