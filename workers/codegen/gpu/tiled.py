"""The GPU schedule: one tiled product, told where its operands lie and how to load them.

A convolution is an implicit product: its patches are gathered as each tile is loaded.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dataflow.errors import UnimplementedError
from dataflow.support.symbolic.arithmetic import deferred, divides
from dataflow.support.symbolic.size import estimate, varies
from workers.codegen.contraction.geometry import Convolution, FilterGradient, Patches, Product
from workers.codegen.contraction.writer import StageSpec, Writer, split_count
from workers.codegen.gpu.tiles import (
    SPLIT_STEP,
    Extent,
    Tile,
    choose_splits,
    choose_tile,
    fitting_tiles,
)
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage, Target

# A work-item that adds more terms than this keeps a second set of sums, for accuracy.
_LONG_SUM = 4096
# What a function that serves any sizes is suited to.
_USUAL = Extent(count=64, rows=192, inner=128, columns=192)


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

    def loads(self, tile: Tile, edge: int, sizes_vary: bool) -> Loads:
        share, runs = edge * tile.depth // tile.items, (1,) if sizes_vary else (1, 2, 4)
        run = max(n for n in runs if divides(n, self.adjacent) and share % n == 0)
        return Loads(self.along_inner, run)


def product(writer: Writer, product: Product) -> list[Stage]:
    rows, inner, flip_a = product.rows, product.inner, product.transpose_a
    return _stages(
        writer,
        "gpu_product",
        "product_" + "".join("nt"[flip] for flip in (flip_a, product.transpose_b)),
        Extent(product.count, rows, inner, product.columns),
        "inner" if flip_a else "rows",
        _Operand(not flip_a, rows if flip_a else inner),
        _Operand(product.transpose_b, inner if product.transpose_b else writer.columns),
        {"inner": inner} if flip_a else {"rows": rows},
        product=product,
        bounded=(),
        pooled=None,
    )


def convolution(writer: Writer, convolution: Convolution) -> list[Stage]:
    patches, reverse, columns = convolution.patches, convolution.reverse, writer.group_columns
    down, across = patches.y.phases(), patches.x.phases()
    rows = patches.images * down[0].pixels * across[0].pixels
    inner = max(x.taps for x in down) * max(x.taps for x in across) * patches.channels
    return _stages(
        writer,
        "gpu_convolution",
        "input_gradient" if reverse else "convolution",
        Extent(patches.groups * len(down) * len(across), rows, max(inner, 1), columns),
        "rows",
        _Operand(True, patches.channels),
        _Operand(reverse, patches.channels if reverse else columns),
        {"images": patches.images},
        reverse=reverse,
        **_patch_names(patches, convolution.windows, "a"),
    )


def filter_gradient(writer: Writer, gradient: FilterGradient) -> list[Stage]:
    patches = gradient.patches
    return _stages(
        writer,
        "gpu_filter_gradient",
        "filter_gradient",
        Extent(patches.groups, patches.depth, patches.pixels, writer.group_columns),
        "inner",
        _Operand(False, patches.channels),
        _Operand(False, writer.group_columns),
        {"images": patches.images},
        **_patch_names(patches, gradient.windows, "b"),
    )


def _stages(
    writer: Writer,
    template: str,
    kind: str,
    extent: Extent,
    batch: str,
    a: _Operand,
    b: _Operand,
    sizes: Mapping[str, int],
    **names: Any,
) -> list[Stage]:
    """`batch` names the size of the extent that follows the batch."""
    target, itemsize = writer.target, writer.dtype.size
    if not fitting_tiles(target, itemsize):
        raise UnimplementedError(
            f"A product needs more local memory than the device's {target.local_memory} "
            "bytes. Set DATAFLOW_SCHEDULE=cpu."
        )
    sums = replace(target, rates=()), itemsize, batch, writer.most_splits(extent.inner)
    splits = deferred(_splits, *sums, *_sides(extent), least=1)
    if target.sizes_vary:
        tile = choose_tile(target, itemsize, kind, _USUAL, 1)
    else:
        # The tile affects only speed, and a symbolic size may grow far past its example.
        pairs = zip(_sides(extent), _sides(_USUAL), strict=True)
        typical = Extent(*(max(estimate(x), usual) if varies(x) else x for x, usual in pairs))
        tile = choose_tile(target, itemsize, kind, _rough(typical, batch), estimate(splits))
    names |= {
        "tile": tile,
        "split_step": SPLIT_STEP,
        "long_sum": extent.inner > _LONG_SUM * splits and writer.dtype.is_floating,
        "a_loads": a.loads(tile, tile.height, target.sizes_vary),
        "b_loads": b.loads(tile, tile.width, target.sizes_vary),
    }
    groups = extent.count * tile.groups(extent.rows, extent.columns) * splits
    sizes = {**sizes, "tiles_y": ceil_div(extent.rows, tile.height), "splits": splits}
    spec = StageSpec(template, (groups * tile.items,), sizes, names, (tile.items,))
    return writer.stages(spec)


def _sides(extent: Extent) -> tuple[int, ...]:
    return extent.count, extent.rows, extent.inner, extent.columns


def _rough(extent: Extent, batch: str) -> Extent:
    """Batches of about the same size should share a function."""
    return replace(extent, **{batch: 1 << (getattr(extent, batch) - 1).bit_length()})


def _splits(target: Target, itemsize: int, batch: str, allowed: int, *sides: int) -> int:
    if allowed == 1:
        return 1
    extent = Extent(*sides)
    counts = partial(split_count, allowed, extent.inner)
    return choose_splits(target, itemsize, _rough(extent, batch), counts)


def _patch_names(
    patches: Patches, windows: tuple[int, int] | None, gradient: str
) -> dict[str, Any]:
    """`gradient` is the operand that a pool's windows, if there are any, stand for."""
    pooled = gradient if windows else None
    return {
        "patches": patches,
        "bands_y": patches.y.phases(),
        "bands_x": patches.x.phases(),
        "windows": windows,
        "pooled": pooled,
        "bounded": ("a", pooled),
    }
