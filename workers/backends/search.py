"""Measures each tile of the GPU schedule on a device, for each kind of product.

The search is bounded: a dozen tiles, one problem for each, and a limit on the time. A tile whose
kernel fails, or gives a wrong result, gets no rate, and so is never used.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import pyopencl as cl

from dataflow import dtypes
from dataflow.core.shapes import Shape, TensorType
from dataflow.errors import DataflowError
from dataflow.primitives.base import Contraction
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.window import Window
from placement.fusion.kernel import Instruction, Kernel
from workers.backends.base import Call
from workers.backends.opencl import OpenCLBackend
from workers.backends.tuning import Rates
from workers.codegen.gpu.matrices import PATCH_ADDRESS
from workers.codegen.gpu.tiles import HALF, Method, Tile, fitting_tiles, method_for
from workers.codegen.source import Target

# The commonest come first, in case the time runs out.
KINDS = (
    "product_nn",
    "product_nt",
    "product_tn",
    "convolution",
    "input_gradient",
    "filter_gradient",
    "product_tt",
)
# Of the largest tiles, each compute unit gets this many, so that the last ones count for little.
_GROUPS_A_UNIT = 8
# Too short to be split, so the tile alone is measured.
_INNER = 512
_RUNS = 3
# A run that takes this long is not repeated, since chance adds little to it.
_LONG_SECONDS = 1
_SAME = Window((1, 1), "SAME")


def kinds_of(target: Target) -> tuple[str, ...]:
    has_halves = method_of(target, KINDS[0] + HALF).matrix_instruction
    return tuple(kind + x for kind in KINDS for x in (("", HALF) if has_halves else ("",)))


def method_of(target: Target, kind: str) -> Method:
    return method_for(target, dtypes.float32, _operand_type(kind), _operand_type(kind))


def _operand_type(kind: str) -> dtypes.DType:
    return dtypes.bfloat16 if kind.endswith(HALF) else dtypes.float32


def search(
    device: cl.Device, target: Target, kinds: Sequence[str], seconds: float
) -> Iterator[Rates]:
    """The rates for each kind in turn. A kind is begun only while there is time left."""
    deadline = time.monotonic() + seconds
    for kind in kinds:
        measure, rates = measurer(device, target, kind), []
        for tile in candidates(target, kind):
            with suppress(DataflowError):
                if (rate := measure(tile.name)) > 0:
                    rates.append((kind, tile.name, rate))
        yield tuple(rates)
        if time.monotonic() > deadline:
            return


def candidates(target: Target, kind: str) -> list[Tile]:
    """Those that suit the kind's problem, whose addresses may take several registers."""
    addresses = 1 if kind.startswith("product") else PATCH_ADDRESS, 1
    return fitting_tiles(target, replace(method_of(target, kind), addresses=addresses))


def _problem(kind: str, tiles: int) -> tuple[Contraction, Shape, Shape]:
    across = max(math.isqrt(tiles), 1)
    rows, columns = 128 * -(-tiles // across), 128 * across
    images = -(-tiles // 2), 16, 16, 64
    if kind == "convolution":
        return Conv(_SAME), images, (3, 3, 64, 128)
    if kind == "input_gradient":
        return ConvInputGrad(_SAME, (16, 16)), images, (3, 3, 128, 64)
    if kind == "filter_gradient":
        channels = 128 * -(-rows // (9 * 128))
        return ConvFilterGrad(_SAME, (3, 3)), (2, 16, 16, channels), (2, 16, 16, columns)
    flip_a, flip_b = (letter == "t" for letter in kind[-2:])
    a, b = (rows, _INNER), (_INNER, columns)
    return MatMul(flip_a, flip_b), a[:: -1 if flip_a else 1], b[:: -1 if flip_b else 1]


def measurer(
    device: cl.Device, target: Target, kind: str, tiles: int | None = None
) -> Callable[[str], float]:
    """A function from a tile's name to its GFLOP/s: zero if it is too large, NaN if it is wrong.

    The problem's result holds the largest tile `tiles` times, or by default fills the device.
    """
    dtype, tiles = _operand_type(kind), tiles or _GROUPS_A_UNIT * target.compute_units
    primitive, *shapes = _problem(kind.removesuffix(HALF), tiles)
    rng = np.random.default_rng(0)
    # Small whole numbers add exactly, in any order.
    arrays = [rng.integers(-3, 4, shape, np.int8).astype(np.float32) for shape in shapes]
    expected, arrays = primitive.evaluate(*arrays), [x.astype(dtype.dtype) for x in arrays]
    primitive = replace(primitive, wide_result=dtype.is_half)
    types = tuple(TensorType(dtype, shape) for shape in shapes)
    result = primitive.infer(*types)
    kernel = Kernel(types, (Instruction(primitive, (0, 1), result),), (2,))

    def measure(tile: str) -> float:
        only = replace(target, rates=((kind, tile, 1.0),))
        backend = OpenCLBackend(device, target=only)
        actual = np.full(result.shape, np.nan, np.float32)
        with ExitStack() as held:

            def holding(array: np.ndarray) -> cl.Buffer:
                held.callback(backend.release, memory := backend.allocate(array.nbytes))
                backend.write(memory, array.view(np.uint8))
                return memory

            a, b, out = map(holding, (*arrays, actual))
            (launch,) = backend.prepare([Call(kernel, (a, b), (out,))])
            seconds = _least_seconds(backend, launch)
            backend.read(out, actual)
        if not np.array_equal(actual, expected):
            return math.nan
        # A backend that has had to shrink its work-groups has run another tile.
        return primitive.flops(result, *types) / seconds / 1e9 if backend.target == only else 0

    return measure


def _least_seconds(backend: OpenCLBackend, launch: Callable[[], object]) -> float:
    """The first launch is not counted: some drivers finish compiling in it."""
    launch()
    backend.finish()
    least = _timed(backend, launch)
    for _ in range(_RUNS - 1 if least < _LONG_SECONDS else 0):
        least = min(least, _timed(backend, launch))
    return least


def _timed(backend: OpenCLBackend, launch: Callable[[], object]) -> float:
    """Two launches in a row hide half of the wait for the last."""
    start = time.perf_counter()
    launch()
    launch()
    backend.finish()
    return (time.perf_counter() - start) / 2
