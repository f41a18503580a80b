"""Random operators.

Each element is a pure function of the graph's seed, the operator's place among the draws, and the
element's position. So any devices draw the same, and a second run of a draw repeats it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.dtypes import finfo
from dataflow.errors import BadValueError, UnimplementedError
from dataflow.ops.creation import ones_like
from dataflow.ops.precision import float_for, widened
from dataflow.ops.random import RandomBits
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Philox, select
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.scan import Scan
from dataflow.primitives.sorting import ArgSort, Search
from dataflow.primitives.special import Special
from dataflow.torch.ops.elementwise import is_number, of_operands, scaled
from dataflow.torch.ops.numbers import require
from dataflow.torch.ops.scatters import along
from dataflow.torch.ops.shapes import part
from dataflow.torch.registry import NO_GENERATOR, Call, converts

# How many words one operator may take for each element.
_WORDS = 256


class Draws(RandomBits):
    """The random bits of one operator, for each element of a shape."""

    def __init__(self, call: Call, sizes: Sequence[Size]) -> None:
        shared = call.shared
        seed = shared.seed if call.seed is None else call.operand(call.seed, dtypes.int64)
        if seed is None:
            raise BadValueError("It draws random numbers, but the graph was given no seed.")
        self._call, self._seed = call, seed
        self._next = call.node.meta.get("draw", shared.draws) * _WORDS
        shared.draws += 1
        super().__init__(tuple(sizes))

    def words(self) -> Tensor:
        self._next += 1
        return Philox()(
            self._positions, self._call.operand(self._next - 1, dtypes.int64), self._seed
        )


def chances(call: Call, sizes: Sequence[Size], p: Any) -> Tensor:
    """Bools, each of which is true with the chance `p`."""
    return each.less(Draws(call, sizes).uniform(dtypes.float32), call.operand(p, dtypes.float32))


def _shifted(call: Call, x: Tensor, scale: Any, shift: Any) -> Tensor:
    result = scaled(call, x, scale)
    return result if is_number(shift, 0) else each.add(result, call.operand(shift))


@converts("bernoulli")
def bernoulli(call: Call, x: Tensor, p: Any = None) -> Tensor:
    return chances(call, call.shape(), x if p is None else p)


@converts("rand", "rand_like")
def rand(call: Call, like: Any) -> Tensor:
    return Draws(call, call.shape()).uniform(call.dtype)


@converts("uniform")
def uniform(call: Call, like: Tensor, low: Any, high: Any) -> Tensor:
    start, end = (call.operand(x, call.dtype) for x in (low, high))
    span = call.operand(end) - call.operand(start)
    drawn = call.operand(_shifted(call, rand(call, like), span, low), call.dtype)
    # The sum may round up to the end that is left out.
    return select(each.equal(drawn, end), start, drawn)


@converts("randn", "randn_like")
def randn(call: Call, like: Any = None) -> Tensor:
    return Draws(call, call.shape()).normals(call.working)[0]


@converts("normal")
def normal(call: Call, mean: Any, std: Any, size: Any = None) -> Tensor:
    return _shifted(call, randn(call), std, mean)


@converts("normal_functional")
def normal_like(call: Call, like: Tensor, mean: Any, std: Any) -> Tensor:
    return normal(call, mean, std)


@converts("prims::uniform")
def primitive_uniform(call: Call, sizes: Any, *, low: Any, high: Any, stride: Any) -> Tensor:
    return uniform(call, sizes, low, high)


@converts("prims::normal")
def primitive_normal(call: Call, sizes: Any, *, mean: Any, std: Any) -> Tensor:
    return normal(call, mean, std)


@converts("log_normal")
def log_normal(call: Call, like: Tensor, mean: Any, std: Any) -> Tensor:
    return each.exp(normal(call, mean, std))


@converts("exponential")
def exponential(call: Call, like: Tensor, rate: Any) -> Tensor:
    return Draws(call, call.shape()).exponential(call.working) / call.operand(rate)


@converts("cauchy")
def cauchy(call: Call, like: Tensor, median: Any, sigma: Any) -> Tensor:
    angle = (Draws(call, call.shape()).uniform(call.working) - 0.5) * math.pi
    return _shifted(call, each.tan(angle), sigma, median)


@converts("geometric")
def geometric(call: Call, like: Tensor, p: Any) -> Tensor:
    wait = Draws(call, call.shape()).exponential(float_for(call.dtype))
    return each.ceil(wait / -each.log1p(-call.operand(p, wait.dtype)))


def _integers(call: Call, low: Any, count: Any) -> Tensor:
    """The remainder of 64 bits, as PyTorch takes it."""
    bits = Draws(call, call.shape()).long_words()
    drawn = call.operand(each.floor_modulo(bits, call.operand(count, bits.dtype)), dtypes.int64)
    return drawn if is_number(low, 0) else drawn + call.operand(low, dtypes.int64)


def _between(call: Call, *limits: Any) -> Tensor:
    low, high = (
        x if isinstance(x, int) else call.operand(x, dtypes.int64) for x in (0, *limits)[-2:]
    )
    if isinstance(low, int) and isinstance(high, int) and low >= high:
        raise BadValueError(f"No integer lies in [{low}, {high}).")
    return _integers(call, low, high - low)


@converts("randint")
def randint(call: Call, *arguments: Any) -> Tensor:
    return _between(call, *arguments[:-1])


@converts("randint_like")
def randint_like(call: Call, like: Tensor, *limits: Any) -> Tensor:
    return _between(call, *limits)


@converts("random")
def random(call: Call, like: Tensor, *limits: Any) -> Tensor:
    """With no upper limit, it reaches the last integer that the type holds exactly."""
    if limits and limits[-1] is not None:
        return _between(call, *limits)
    dtype = call.dtype
    if dtype.is_floating:
        largest = 2 ** (finfo(dtype).nmant + 1)
    else:
        largest = 1 if dtype.is_bool else int(dtype.max)
    low = limits[0] if limits else 0
    return _integers(call, low, min(largest + 1 - low, 2**64 - 1))


@converts("randperm")
def randperm(call: Call, count: Size) -> Tensor:
    return ArgSort()(Draws(call, (count,)).long_words())


@converts("multinomial")
def multinomial(call: Call, weights: Tensor, count: Size, replacement: bool) -> Tensor:
    wide = widened(weights)
    totals = Scan("sum", -1)(wide)
    total = part(totals, -1, -1, None)
    is_valid = Reduce(each.logical_and, (-1,))(wide >= 0) & (total > 0) & (total < math.inf)
    require(call, is_valid, "Each row of weights must be finite, not negative, and not all zero.")
    if replacement and not is_number(count, 1):
        drawn = Search(inclusive=True)(
            totals, Draws(call, call.shape()).uniform(wide.dtype) * total
        )
        # Rounding may land a draw on a class with no weight. It goes to the last one with any.
        ranks = Scan("sum", -1)(call.operand(wide > 0, dtypes.int32))
        return Search()(ranks, each.maximum(along(ranks, -1, drawn), ranks._like(1)))
    # Each class waits an exponential time at its own rate, and the first to arrive are drawn.
    earliness = wide / Draws(call, sizes_of(wide)).exponential(wide.dtype)
    if is_number(count, 1):
        return ArgReduce(True, -1)(earliness)
    return ArgSort(descending=True, keep=count)(earliness)


@converts("native_dropout")
def dropout(call: Call, x: Tensor, p: Any, train: bool | None) -> list[Tensor]:
    if train is False:
        return [x, ones_like(x, dtypes.bool)]
    kept = chances(call, call.shape(), 1 - p)
    if isinstance(p, Tensor):
        return [dropout_backward(call, x, kept, select(p < 1, 1 / (1 - p), 0)), kept]
    return [dropout_backward(call, x, kept, 1 / (1 - p) if p < 1 else 0), kept]


@converts("native_dropout_backward")
def dropout_backward(call: Call, x: Tensor, kept: Tensor, scale: Any) -> Tensor:
    return each.multiply(call.operand(x), select(kept, call.operand(scale), 0))


def _by_quantile(call: Call, generator: Any) -> Tensor:
    """Uniform numbers that are neither 0 nor 1, for a quantile function that the host computes."""
    if generator is not None:
        raise UnimplementedError(NO_GENERATOR)
    return (call.operand(Draws(call, call.shape()).words(), dtypes.float64) + 0.5) * 2.0**-32


@converts("poisson")
def poisson(call: Call, rate: Tensor, generator: Any) -> Tensor:
    return Special("poisson_quantile")(_by_quantile(call, generator), call.operand(rate))


@converts("binomial")
def binomial(call: Call, count: Tensor, p: Tensor, generator: Any) -> Tensor:
    return Special("binomial_quantile")(_by_quantile(call, generator), *call.operands(count, p))


@converts("_standard_gamma")
def gamma(call: Call, shape: Tensor, generator: Any) -> Tensor:
    drawn = call.operand(Special("gammaincinv")(shape, _by_quantile(call, generator)))
    return each.maximum(drawn, call.operand(finfo(call.dtype).tiny))


of_operands(Special("beta_slope"), "_dirichlet_grad")
of_operands(Special("gamma_slope"), "_standard_gamma_grad")
