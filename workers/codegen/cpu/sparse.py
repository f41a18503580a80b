"""Products that skip an operand's zeros, of which a ReLU and its gradient leave half or more.

A first stage lists the non-zeros of each line of that operand: each row of `a`, or each column of
`b`. The second loads a vector for every multiply-add, which a core can sustain only from its
first-level cache, so its panels are small. It is faster than a dense product until about three
values in four are non-zero (measured on Zen 3).
"""

from __future__ import annotations

from dataclasses import replace

from dataflow.support.symbolic.arithmetic import larger, smaller
from dataflow.support.symbolic.size import decided, varies
from placement.targets.sparsity import MOST_LISTED
from workers.codegen.contraction.geometry import Product
from workers.codegen.contraction.writer import StageSpec, Writer
from workers.codegen.cpu.tiles import Tile, busy_units, even_part, lanes_of, operands_of
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage, c_type, render

# Three quarters of the smallest first-level cache. Lists and sums pass through the rest.
PANEL_BYTES = 24 << 10
# Eight sums barely hide a multiply-add's latency, and fourteen leave a register for the value.
_FEWEST_VECTORS, _AMPLE_VECTORS, _MOST_VECTORS = 8, 10, 14
_BLOCK_LINES = 256
# Below these, listing, packing or storing costs more than skipping saves.
_FEWEST_LINES = 32
_SHORTEST_SUM = 64
_FEWEST_MULTIPLIES = 1 << 23


def product(writer: Writer, product: Product) -> list[Stage] | None:
    """None if a dense product suits it better."""
    operands = operands_of(writer)
    # Multiplying pairs is as fast as skipping three values in four.
    if product.sparse is None or product.count > 1 or operands[0].packing.terms > 1:
        return None
    operand, inner, lanes = product.sparse, product.inner, lanes_of(writer)
    lines, length = (product.rows, product.columns)[:: -1 if operand else 1]
    slab = even_part(lines, larger(MOST_LISTED // inner // lanes * lanes, 1), lanes)
    if (
        smaller(lines, slab) < _FEWEST_LINES
        or inner < _SHORTEST_SUM
        or length < _FEWEST_VECTORS * lanes
        or lines * inner * length < _FEWEST_MULTIPLIES
        or lanes < 4
    ):
        return None
    # The rows of `a` may be the batch, which should not choose the source.
    is_batch = varies(length) or (operand == 1 and not product.transpose_a)
    tile = Tile(1, _AMPLE_VECTORS if is_batch else vectors_for(length, lanes), lanes)
    depth = min(PANEL_BYTES // (tile.columns * writer.dtype.size), 248) // 8 * 8
    across = not product.transpose_b if operand else product.transpose_a
    names = {
        "operand": operand,
        "read": operands[1 - operand],
        "tile": tile,
        "depth": depth,
        "block": _BLOCK_LINES,
        "along_inner": not product.transpose_a if operand else product.transpose_b,
    }
    panels, step = ceil_div(length, tile.columns), even_part(inner, depth, 8)
    units, stages = busy_units(writer, lines * inner * length), []
    for number in range(decided(ceil_div(lines, slab))):
        first = number * slab
        count = smaller(slab, lines - first)
        largest = smaller(
            _BLOCK_LINES, larger(ceil_div(count, ceil_div(units, panels)), _FEWEST_LINES)
        )
        block = even_part(count, largest, lanes)
        sizes = {"lines": count, "inner": inner, "pass": step, "block_lines": block}
        listing = StageSpec(
            "cpu_list_nonzeros",
            (ceil_div(inner, step), ceil_div(count, block), 1),
            sizes
            | {"start": first if across else first * inner, "pitch": lines if across else inner},
            {
                "operand": operand,
                "read": operands[operand],
                "across": across,
                "tile": Tile(1, 1, 8),
            },
        )
        sizes = sizes | {"first_line": first, "length": length}
        spec = StageSpec("cpu_sparse_product", (panels, ceil_div(count, block), 1), sizes, names)
        stages += [
            replace(writer.stage(listing), helpers=(list_eight(writer, "global"),)),
            *writer.stages(spec),
        ]
    return stages


def vectors_for(length: int, lanes: int) -> int:
    """The panel's width that loads least, counting the value that each of its rows is scaled by."""
    needed = ceil_div(length, lanes)
    widths = range(min(_FEWEST_VECTORS, needed), _MOST_VECTORS + 1)
    return min(
        widths,
        key=lambda vectors: ceil_div(needed, vectors) * (max(vectors, _AMPLE_VECTORS - 0.5) + 0.5),
    )


def list_eight(writer: Writer, space: str) -> str:
    """The C function that lists the non-zeros of a vector, in an address space."""
    kept = ([lane for lane in range(8) if pattern >> lane & 1] for pattern in range(256))
    return render(
        "cpu_list_eight.cl",
        space=space,
        scalar=c_type(writer.dtype),
        table=[int.from_bytes(lanes, "little") for lanes in kept],
        is_clang=writer.target.is_clang,
    )
