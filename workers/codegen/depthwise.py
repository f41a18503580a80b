"""Convolutions in which each group has one input channel, under either schedule.

As matrix products they would fill one lane of each vector, so here the lanes are channels instead.
"""

from __future__ import annotations

from typing import Any

from workers.codegen.contraction.geometry import Convolution, FilterGradient, Patches
from workers.codegen.contraction.writer import StageSpec, Writer
from workers.codegen.cpu.tiles import busy_units, even_part, round_up
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage

# Three taps by four vectors of sums fit sixteen registers.
_TAPS, _VECTORS = 3, 4
# Each multiplication waits for two loads, and so is worth several of a product's.
_COST = 4
_SPLIT_BYTES = 256 << 10
_GROUP_SIZE = 128
_ITEMS_A_GPU_UNIT = 1024


def convolution(writer: Writer, convolution: Convolution) -> list[Stage]:
    patches = convolution.patches
    blocks, names = _layout(writer, patches)
    sizes = {"pixels": patches.pixels}
    if names["on_cpu"]:
        items = sizes["shares"] = busy_units(writer, _COST * writer.result.size * patches.depth)
    else:
        items = patches.pixels * blocks
    names["reverse"] = convolution.reverse
    return _stages(writer, "depthwise_convolution", items, sizes, names)


def filter_gradient(writer: Writer, gradient: FilterGradient) -> list[Stage]:
    patches = gradient.patches
    blocks, names = _layout(writer, patches)
    taps = names["taps"] = even_part(patches.x.taps, _TAPS)
    items = blocks * patches.y.taps * ceil_div(patches.x.taps, taps)
    if names["on_cpu"]:
        # Several work-items read each split in turn, so it should stay in the cache.
        units = busy_units(writer, _COST * writer.result.size * patches.pixels)
        touched = 2 * patches.pixels * writer.columns * writer.dtype.size
        wanted = round_up(ceil_div(touched, _SPLIT_BYTES), units)
    else:
        wanted = ceil_div(_ITEMS_A_GPU_UNIT * writer.target.compute_units, items)
    splits = writer.splits(patches.pixels, wanted)
    sizes = {"pixels": patches.pixels, "splits": splits}
    return _stages(writer, "depthwise_filter_gradient", items * splits, sizes, names)


def _layout(writer: Writer, patches: Patches) -> tuple[int, dict[str, Any]]:
    """Into how many blocks of vectors the channels fall, and the names that both templates use."""
    on_cpu, columns = writer.target.schedule == "cpu", writer.columns
    # Overlapping vectors store some elements twice, which only a single work-item may do.
    if on_cpu:
        widest = min(writer.target.lanes(writer.dtype), columns)
        lanes = max(n for n in (1, 2, 4, 8, 16) if n <= widest)
    else:
        lanes = max(n for n in (1, 2, 4) if columns % n == 0)
    vectors = even_part(ceil_div(columns, lanes), _VECTORS) if on_cpu else 1
    names = {"patches": patches, "on_cpu": on_cpu, "lanes": lanes, "vectors": vectors}
    return ceil_div(columns, lanes * vectors), names


def _stages(
    writer: Writer, template: str, items: int, sizes: dict[str, int], names: dict[str, Any]
) -> list[Stage]:
    if writer.target.schedule == "cpu":
        return writer.stages(StageSpec(template, (items, 1, 1), sizes, names))
    group = min(_GROUP_SIZE, writer.target.max_work_group_size)
    return writer.stages(StageSpec(template, (round_up(items, group),), sizes, names, (group,)))
