"""Random numbers that do not depend on the devices.

Each element is a pure function of the seeds, the op's name, the number of committed runs of that
op, and the element's position in the whole tensor. So any split of a tensor draws the same numbers.
"""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from dataflow import dtypes
from dataflow.core.graph import get_default_graph
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.dtypes import DType, finfo
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.composite import composite
from dataflow.ops.control import checked, identity
from dataflow.ops.creation import constant, convert_to_tensor
from dataflow.ops.indexing.gathers import gather
from dataflow.ops.precision import as_type, widened, working_type
from dataflow.ops.reductions import argmax
from dataflow.ops.sizes import as_int, as_size, as_sizes
from dataflow.ops.sorting import argsort
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckDivisor
from dataflow.primitives.elementwise import Cast, Philox, select
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import ExpandDims, Identity
from dataflow.primitives.sources import Iota

# One normal draw in 22 lies beyond two deviations, so about one element in 10**8 loses all six
# and is drawn uniformly instead.
_TRUNCATION_PAIRS = 3


def set_random_seed(seed: int | None) -> None:
    """Seed the default graph's random ops. Call it before building them."""
    get_default_graph().seed = None if seed is None else as_int(seed)


def in_step_by_seed(seed: int | None) -> AbstractContextManager[None]:
    """Let the block draw what any other with this seed does, whatever its name.

    It is for the ops that scripts give one seed so as to treat an image and its labels alike.
    """
    graph = get_default_graph()
    return graph._within() if seed is None else graph._within(stream="")


class RandomBits(ABC):
    """Random bits for each element of a shape, and the numbers that are made from them."""

    def __init__(self, sizes: tuple[Size, ...]) -> None:
        steps = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        self._positions = get_default_graph()._add(Iota(dtypes.int64, sizes, steps))

    @abstractmethod
    def words(self) -> Tensor:
        """32 fresh bits for each element."""

    def long_words(self) -> Tensor:
        wide = Cast(dtypes.uint64)
        return wide(self.words()) * (1 << 32) + wide(self.words())

    def uniform(self, dtype: DType) -> Tensor:
        """Every multiple of the type's resolution in [0, 1), with equal chance."""
        if not dtype.is_floating:
            raise BadTypeError(f"It draws floats, not {dtype}.")
        kept = finfo(dtype).nmant + 1
        bits = self.long_words() if dtype is dtypes.float64 else self.words()
        top = each.shift_right(bits, bits._like(8 * bits.dtype.size - kept))
        return Cast(dtype)(top) * 2.0**-kept

    def exponential(self, dtype: DType) -> Tensor:
        """A standard exponential draw that is never zero or infinite."""
        uniform = self.uniform(dtype)
        return -each.log(each.maximum(uniform, uniform._like(finfo(dtype).tiny)))

    def normals(self, dtype: DType) -> tuple[Tensor, Tensor]:
        """Two independent standard normal draws, by the Box-Muller transform."""
        radius = each.sqrt(-2 * each.log(1 - self.uniform(dtype)))
        angle = 2 * math.pi * self.uniform(dtype)
        return radius * each.cos(angle), radius * each.sin(angle)


class _Stream(RandomBits):
    """The random bits of the op being built."""

    def __init__(self, sizes: tuple[Size, ...], seed: int | None) -> None:
        graph = get_default_graph()
        own_seed = None if seed is None else as_int(seed)
        name = graph._scope.prefix if graph._scope.stream is None else graph._scope.stream
        self._identity = f"{graph.seed} {own_seed} {name}"
        self._draws = 0
        super().__init__(sizes)
        # With no seed the count starts anywhere, so a checkpoint of it holds the whole stream.
        is_unseeded = graph.seed is None and seed is None
        first = graph._entropy if is_unseeded else 0
        runs = Variable(first, trainable=False, collections=[], name="runs", dtype=dtypes.int64)
        runs._counts_runs = True
        if is_unseeded:
            graph._unseeded.add(runs.op.name)
        so_far = identity(runs)
        with graph.control_dependencies([runs.assign_add(1)]):
            self._runs = identity(so_far)

    def words(self) -> Tensor:
        digest = hashlib.sha256(f"{self._identity} {self._draws}".encode()).digest()
        self._draws += 1
        key = constant(int.from_bytes(digest[:8], "little", signed=True), dtypes.int64)
        return Philox()(self._positions, self._runs, key)


@composite("random_uniform")
def random_uniform(
    shape: Any,
    minval: Any = 0,
    maxval: Any = None,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Numbers in [minval, maxval). For floats `maxval` is 1 unless given."""
    dtype = dtypes.as_dtype(dtype)
    if dtype.is_integer and maxval is None:
        raise BadValueError("Integers need a `maxval`.")
    stream = _Stream(as_sizes(shape), seed)
    low, high = (convert_to_tensor(x, dtype) for x in (minval, 1 if maxval is None else maxval))
    if not dtype.is_integer:
        drawn = low + stream.uniform(dtype) * (high - low)
        if isinstance(minval, int | float) and minval == 0:
            return drawn
        # The sum may round up to the end that is left out.
        return select(each.equal(drawn, high), low, drawn)
    if isinstance(minval, int) and isinstance(maxval, int) and minval >= maxval:
        raise BadValueError(f"No integer lies in [{minval}, {maxval}).")
    wide = Cast(dtypes.uint64)
    count = checked(select(high > low, wide(high) - wide(low), 0), CheckDivisor())
    return Cast(dtype)(wide(low) + each.floor_modulo(stream.long_words(), count))


@composite("random_normal")
def random_normal(
    shape: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Numbers from a normal distribution."""
    dtype = dtypes.as_dtype(dtype)
    standard, _ = _Stream(as_sizes(shape), seed).normals(working_type(dtype))
    return as_type(standard, dtype) * stddev + mean


@composite("truncated_normal")
def truncated_normal(
    shape: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Normal numbers, drawn again where they lie more than two deviations from the mean."""
    stream, dtype = _Stream(as_sizes(shape), seed), dtypes.as_dtype(dtype)
    standard = stream.uniform(working_type(dtype)) * 4 - 2
    for _ in range(_TRUNCATION_PAIRS):
        for draw in stream.normals(standard.dtype):
            standard = select(abs(draw) <= 2, draw, standard)
    return as_type(standard, dtype) * stddev + mean


def exponential(sizes: tuple[Size, ...], dtype: DType, seed: int | None) -> Tensor:
    """Standard exponential draws, for the op being built."""
    return _Stream(sizes, seed).exponential(dtype)


@composite("categorical")
def categorical(
    logits: Any,
    num_samples: Any,
    dtype: Any = None,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """[batch, num_samples] class numbers, drawn by the softmax of [batch, classes] logits."""
    scores = widened(Identity((None, None))(convert_to_tensor(logits)))
    batch, classes = sizes_of(scores)
    # Each class waits an exponential time at its own rate, and the first to arrive is drawn.
    waits = exponential((batch, as_size(num_samples), classes), scores.dtype, seed)
    earliness = ExpandDims(1)(scores) - each.log(waits)
    return argmax(earliness, -1, output_type=dtype or dtypes.int64)


@composite("multinomial")
def multinomial(
    logits: Any,
    num_samples: Any,
    seed: int | None = None,
    name: str | None = None,
    output_dtype: Any = None,
) -> Tensor:
    """`categorical`, with its older order of arguments."""
    return categorical(logits, num_samples, output_dtype, seed)


@composite("RandomShuffle")
def random_shuffle(value: Any, seed: int | None = None, name: str | None = None) -> Tensor:
    """The rows in a random order. Two ops with one `seed` take the same."""
    x = convert_to_tensor(value)
    if x._type.rank == 0:
        return x
    with in_step_by_seed(seed):
        return gather(x, argsort(_Stream(sizes_of(x)[:1], seed).long_words()))
