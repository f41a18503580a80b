"""Where the operands and the results of products and convolutions lie, as the tile IR asks.

A convolution is an implicit product: its patches are gathered as each tile is loaded. Every offset
is written as a part that follows the line plus a part that follows the sum, so that a compiler
lifts the first out of the main loop and works out the second once a round.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from dataflow.support.symbolic.size import varies
from workers.codegen.contraction.geometry import Axis, Convolution, FilterGradient, Patches, Product
from workers.codegen.gpu.ir import Namer, Program
from workers.codegen.gpu.layouts import INNER, LINE, Point
from workers.codegen.gpu.scalars import Scalar, Value, all_of, below, choose, equal
from workers.codegen.gpu.tiles import Extent
from workers.codegen.source import Target, size

# From a line and a place in the sum to an offset, and whether the element exists.
Locate = Callable[[Namer, Value, Value], Point]
# The registers that a load from a patch keeps: its offset, and its place along each side.
PATCH_ADDRESS = 3
_MOST_BITS = 16


@dataclass(frozen=True)
class Operand:
    axis: int  # along which it is contiguous
    adjacent: int  # its elements are adjacent and aligned in runs of this many, or of a factor
    address: int = 1  # the registers that each of a work-item's loads keeps


@dataclass(frozen=True)
class Layer:
    """One of a launch's products."""

    rows: Value
    inner: Value
    a: Locate
    b: Locate
    # From one of its rows to the result's, and whether that exists.
    row: Callable[[Value], Point]
    first_column: Value = 0


@dataclass(frozen=True)
class Problem:
    label: str
    kind: str
    extent: Extent
    batch: str  # the size of the extent that follows the batch
    inner_factor: int  # of the length of every layer's sum
    a: Operand
    b: Operand
    arguments: Mapping[str, int]
    layer: Callable[[Program, Value], Layer]


def sized(value: int, meaning: str = "", may_vary: bool = False) -> Value:
    """An int, unless it is symbolic or the function will serve other sizes."""
    return Scalar(size(value, meaning)) if may_vary or varies(value) else value


def first_row(matrix: Value, height: Value, heads: Value) -> Value:
    """The rows before the first of a matrix, where those of `heads` matrices are interleaved."""
    return matrix // heads * height * heads + matrix % heads


def of_product(target: Target, product: Product) -> Problem:
    flip_a, flip_b = product.transpose_a, product.transpose_b
    batch = "inner" if flip_a else "rows"

    def layer(program: Program, number: Value) -> Layer:
        rows, inner, columns = (
            program.unsigned(name, f"{name}_given")
            if name == batch
            else sized(getattr(product, name), name, target.sizes_vary)
            for name in ("rows", "inner", "columns")
        )
        heads = [sized(x) for x in product.heads]

        def matrix(name: str, lines: Value, axis: int, heads: Value) -> Locate:
            height, width = (lines, inner) if axis == INNER else (inner, lines)
            start = program.let(f"{name}_start", first_row(number, height, heads) * width)
            pitch = program.let(f"{name}_pitch", width * heads)
            if axis == INNER:
                return lambda _, line, k: (start + line * pitch + k, 1)
            return lambda _, line, k: (start + line + k * pitch, 1)

        a = matrix("a", rows, LINE if flip_a else INNER, heads[0])
        b = matrix("b", columns, INNER if flip_b else LINE, heads[1])
        top = program.let("top_row", first_row(number, rows, heads[2]))
        return Layer(rows, inner, a, b, lambda m: (top + m * heads[2], 1))

    return Problem(
        "gpu_product",
        "product_" + "".join("nt"[flip] for flip in (flip_a, flip_b)),
        Extent(product.count, product.rows, product.inner, product.columns),
        batch,
        product.inner,
        Operand(LINE, product.rows) if flip_a else Operand(INNER, product.inner),
        Operand(INNER, product.inner) if flip_b else Operand(LINE, product.columns),
        {f"{batch}_given": getattr(product, batch)},
        layer,
    )


def of_convolution(convolution: Convolution) -> Problem:
    """Each region has the same grid of pixels, so that they are found by dividing by constants."""
    patches, reverse = convolution.patches, convolution.reverse
    columns, channels = convolution.columns // patches.groups, patches.channels
    phases = patches.y.phases(), patches.x.phases()
    grid, regions = (phases[0][0].pixels, phases[1][0].pixels), len(phases[0]) * len(phases[1])

    def layer(program: Program, number: Value) -> Layer:
        region, group = (
            program.let("region", number % regions),
            program.let("group", number // regions),
        )
        down = _band(program, "y", patches.y, region // len(phases[1]))
        across = _band(program, "x", patches.x, region % len(phases[1]))

        def tap(let: Namer, k: Value) -> tuple[Value, Value, Value]:
            taps = let("taps", k // channels)
            # Bands differ by at most one tap, and dividing by a constant is cheap.
            counts = sorted({band.taps for band in phases[1]} - {0}) or [1]
            fewer, more = taps // counts[0], taps // counts[-1]
            i = let(
                "i", fewer if fewer == more else choose(equal(across.taps, counts[0]), fewer, more)
            )
            return i, let("j", taps - i * across.taps), let("c", k % channels)

        def a(let: Namer, m: Value, k: Value) -> Point:
            pixel, weight = _pixel(let, m, grid), tap(let, k)
            of_pixel, of_tap, inside = _source(let, patches, (down, across), pixel, weight, True)
            return of_pixel + group * channels + of_tap, inside

        def b(let: Namer, n: Value, k: Value) -> Point:
            if not reverse:
                return group * columns + n + k * convolution.columns, 1
            i, j, c = tap(let, k)
            y, x = down.tap + i * patches.y.tap_step, across.tap + j * patches.x.tap_step
            reversed_tap = patches.taps - 1 - (y * patches.x.taps + x)
            of_tap = let("of_tap", reversed_tap * (columns * patches.pitch) + c)
            return n * patches.pitch + group * channels + of_tap, 1

        def row(m: Value) -> Point:
            if regions == 1:
                return m, 1
            image, y, x = _pixel(program.let, m, grid)
            line = image * patches.y.pixels + down.pixel + y * patches.y.spacing
            exists = all_of(below(y, down.pixels), below(x, across.pixels))
            return line * patches.x.pixels + across.pixel + x * patches.x.spacing, exists

        rows = program.let("rows", Scalar("images") * (grid[0] * grid[1]))
        inner = program.let("inner", down.taps * across.taps * channels)
        return Layer(rows, inner, a, b, row, group * columns)

    inner = max(x.taps for x in phases[0]) * max(x.taps for x in phases[1]) * channels
    return Problem(
        "gpu_convolution",
        "input_gradient" if reverse else "convolution",
        Extent(
            patches.groups * regions, patches.images * grid[0] * grid[1], max(inner, 1), columns
        ),
        "rows",
        channels,
        Operand(INNER, channels, PATCH_ADDRESS),
        Operand(INNER, channels) if reverse else Operand(LINE, columns),
        {"images": patches.images},
        layer,
    )


def of_filter_gradient(gradient: FilterGradient) -> Problem:
    patches, columns = gradient.patches, gradient.columns // gradient.patches.groups
    channels, grid = patches.channels, (patches.y.pixels, patches.x.pixels)

    def layer(program: Program, group: Value) -> Layer:
        bands = _band(program, "y", patches.y, 0), _band(program, "x", patches.x, 0)

        def a(let: Namer, m: Value, k: Value) -> Point:
            taps = let("taps", m // channels)
            i, j = let("i", taps // patches.x.taps), let("j", taps % patches.x.taps)
            weight = i, j, let("c", m % channels)
            of_pixel, of_tap, inside = _source(let, patches, bands, _pixel(let, k, grid), weight)
            return of_tap + group * channels + of_pixel, inside

        def b(let: Namer, n: Value, k: Value) -> Point:
            return group * columns + n + k * gradient.columns, 1

        inner = program.let("inner", Scalar("images") * (grid[0] * grid[1]))
        return Layer(patches.depth, inner, a, b, lambda m: (m, 1), group * columns)

    return Problem(
        "gpu_filter_gradient",
        "filter_gradient",
        Extent(patches.groups, patches.depth, patches.pixels, columns),
        "inner",
        grid[0] * grid[1],
        Operand(LINE, channels, PATCH_ADDRESS),
        Operand(LINE, columns),
        {"images": patches.images},
        layer,
    )


@dataclass(frozen=True)
class _Band:
    """A `geometry.Band` that is chosen as the kernel runs."""

    pixel: Value
    pixels: Value
    tap: Value
    taps: Value
    source: Value


def _band(program: Program, name: str, axis: Axis, number: Value) -> _Band:
    find, phases = partial(program.lookup, number=number), axis.phases()
    fields = ("pixel", "pixels", "tap", "taps", "source")
    return _Band(*(find(f"{x}_{name}", [getattr(band, x) for band in phases]) for x in fields))


def _pixel(let: Namer, number: Value, grid: tuple[int, int]) -> tuple[Value, Value, Value]:
    line = let("image_row", number // grid[1])
    return let("image", line // grid[0]), let("y", line % grid[0]), let("x", number % grid[1])


def _source(
    let: Namer,
    patches: Patches,
    bands: tuple[_Band, _Band],
    pixel: tuple[Value, Value, Value],
    tap: tuple[Value, Value, Value],
    stays: bool = False,
) -> tuple[Value, Value, Value]:
    """The pixel's and the tap's parts of an offset, and whether it is inside the source.

    A pixel that `stays` through the main loop keeps a bit for each row and column of taps that lies
    in the padding, so that a load has one test.
    """
    has_bits = stays and patches.y.taps + patches.x.taps <= _MOST_BITS
    outside: list[Value] = []
    wanted: Value = 0
    inside, of_pixel, of_tap = [], pixel[0], tap[0] * 0
    for axis, band, place, step in zip(
        (patches.y, patches.x), bands, pixel[1:], tap[:2], strict=True
    ):
        first, further = let("first", place * axis.stride + band.source), step * axis.source_step
        of_pixel, of_tap = of_pixel * axis.sources + first, of_tap * axis.sources + further
        if _leaves_source(axis) and has_bits:
            wanted += 1 << step + len(outside)
            taps = range(max(x.taps for x in axis.phases()))
            outside += (1 - below(first + n * axis.source_step, axis.sources) for n in taps)
        elif _leaves_source(axis):
            inside.append(below(let("source", first + further), axis.sources))
    if outside:
        bits = let("outside", sum(x * (1 << n) for n, x in enumerate(outside)))
        inside.append(equal(Scalar(str(bits)) & let("wanted", wanted), 0))
    pitch = patches.pitch
    return (
        let("of_pixel", of_pixel * pitch),
        let("of_tap", of_tap * pitch + tap[2]),
        all_of(*inside),
    )


def _leaves_source(axis: Axis) -> bool:
    phases = axis.phases()
    reach = (phases[0].pixels - 1) * axis.stride
    ends = (
        (x.source, x.source + reach + (x.taps - 1) * axis.source_step) for x in phases if x.taps
    )
    return any(first < 0 or last >= axis.sources for first, last in ends)
