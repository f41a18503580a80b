"""The GPU schedule: chooses the block that a work-group owns, and how its tiles are loaded.

No GPU has measured these rules. They follow the usual practice: the largest block that still gives
each compute unit two groups, and a split sum where even small blocks are too few.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dataflow.errors import UnimplementedError
from workers.kernels.contraction.geometry import Convolution, FilterGradient, Patches, Product
from workers.kernels.contraction.writer import Launch, Writer, parts
from workers.kernels.source import Stage

_GROUPS_PER_UNIT = 2
# A smaller group leaves lanes idle on some cards.
_FEWEST_ITEMS = 64
# A work-item that adds more terms than this keeps a second set of sums, for accuracy.
_LONG_SUM = 4096


@dataclass(frozen=True)
class Block:
    """A work-group's items, the 4 x 4 squares of sums that each one keeps, and its tiles' depth."""

    items_y: int
    items_x: int
    quads_y: int
    quads_x: int
    depth: int

    @property
    def items(self) -> int:
        return self.items_y * self.items_x

    @property
    def height(self) -> int:
        return 4 * self.quads_y * self.items_y

    @property
    def width(self) -> int:
        return 4 * self.quads_x * self.items_x

    @property
    def local_elements(self) -> int:
        return self.depth * (self.height + self.width + 8)

    def groups(self, rows: int, columns: int) -> int:
        return parts(rows, self.height) * parts(columns, self.width)


@dataclass(frozen=True)
class Loads:
    """How an operand is read: along which side it is adjacent in memory, and how much at once."""

    along_inner: bool
    run: int


@dataclass(frozen=True)
class _Operand:
    along_inner: bool
    # Its values are adjacent and aligned in runs of this many, or of a multiple.
    adjacent: int

    def loads(self, block: Block, edge: int) -> Loads:
        share = edge * block.depth // block.items
        run = max(n for n in (1, 2, 4) if self.adjacent % n == 0 and share % n == 0)
        return Loads(self.along_inner, run)


def product(writer: Writer, product: Product) -> list[Stage]:
    rows, inner, flip_a = product.rows, product.inner, product.transpose_a
    return _stages(
        writer,
        "gpu_product",
        (product.count, rows, inner),
        _Operand(not flip_a, rows if flip_a else inner),
        _Operand(product.transpose_b, inner if product.transpose_b else writer.columns),
        {"inner": inner} if flip_a else {"rows": rows},
        product=product,
        bounded=(),
        pooled=None,
    )


def convolution(writer: Writer, convolution: Convolution) -> list[Stage]:
    patches, reverse = convolution.patches, convolution.reverse
    down, across = patches.y.phases(), patches.x.phases()
    rows = patches.images * down[0].pixels * across[0].pixels
    return _stages(
        writer,
        "gpu_convolution",
        (patches.groups * len(down) * len(across), rows, patches.depth),
        _Operand(True, patches.channels),
        _Operand(reverse, patches.channels if reverse else writer.group_columns),
        {"images": patches.images},
        may_split=False,
        reverse=reverse,
        **_patch_names(patches, convolution.windows, "a"),
    )


def filter_gradient(writer: Writer, gradient: FilterGradient) -> list[Stage]:
    patches = gradient.patches
    return _stages(
        writer,
        "gpu_filter_gradient",
        (patches.groups, patches.depth, patches.pixels),
        _Operand(False, patches.channels),
        _Operand(False, writer.group_columns),
        {"images": patches.images},
        **_patch_names(patches, gradient.windows, "b"),
    )


def _stages(
    writer: Writer,
    template: str,
    extent: tuple[int, int, int],
    a: _Operand,
    b: _Operand,
    sizes: Mapping[str, int],
    may_split: bool = True,
    **names: Any,
) -> list[Stage]:
    """`extent` is the number of products, and the rows and the inner size of each."""
    (layers, rows, inner), columns = extent, writer.group_columns
    wanted = _GROUPS_PER_UNIT * writer.target.compute_units
    fitting = list(_blocks(writer, rows))
    if not fitting:
        raise UnimplementedError(
            f"A product needs more local memory than the device's {writer.target.local_memory} "
            "bytes. Set DATAFLOW_SCHEDULE=cpu."
        )
    for block in fitting:
        groups = layers * block.groups(rows, columns)
        pieces = writer.pieces(inner, parts(wanted, groups)) if may_split else 1
        long_sum = inner > _LONG_SUM * pieces and writer.dtype.is_floating
        # Only the smallest share of sums leaves registers for a second set.
        if block.quads_y * block.quads_x == 1 or (groups >= wanted and not long_sum):
            break
    loads = {"a_loads": a.loads(block, block.height), "b_loads": b.loads(block, block.width)}
    launch = Launch(
        template,
        (groups * pieces * block.items,),
        (block.items,),
        {**sizes, "blocks_y": parts(rows, block.height), "pieces": pieces},
        {"block": block, "long_sum": long_sum, **loads, **names},
        pieces,
    )
    return writer.stages(launch)


def _blocks(writer: Writer, rows: int) -> Iterator[Block]:
    """The blocks that suit the result's shape and fit the device, the largest first."""
    target, columns, itemsize = writer.target, writer.group_columns, writer.dtype.size
    for side in (16, 8, 4, 2, 1):
        # A narrow or flat result would leave most of a square block empty.
        items_y, items_x = (min(side, _items_for(size)) for size in (rows, columns))
        if items_y * items_x < _FEWEST_ITEMS:
            items_y = items_x = min(side, 8)
        blocks = [Block(items_y, items_x, 1, 1, 16 if items_y * items_x > _FEWEST_ITEMS else 8)]
        if items_x == side and rows >= 8 * side:
            blocks.insert(0, Block(side, side, 2, 1, 8))
            # 64 doubles would not leave an item enough registers.
            if itemsize <= 4 and -columns % (8 * side) < 4 * side:
                blocks.insert(0, Block(side, side, 2, 2, 8))
        for block in blocks:
            if (
                block.items <= target.max_work_group_size
                and block.local_elements * itemsize <= target.local_memory
            ):
                yield block


def _items_for(size: int) -> int:
    return 4 if size <= 16 else 8 if size <= 32 else 16


def _patch_names(
    patches: Patches, windows: tuple[int, int] | None, gradient: str
) -> dict[str, Any]:
    bands = {"bands_y": patches.y.phases(), "bands_x": patches.x.phases()}
    pooled = gradient if windows else None
    return {
        "patches": patches,
        "windows": windows,
        "pooled": pooled,
        "bounded": ("a", pooled),
        **bands,
    }
