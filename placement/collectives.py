"""Collectives, written as ordinary nodes whose inputs lie on other devices.

Partitioning turns those inputs into sends and receives, so a collective is verified, simulated and
drawn like anything else. Terms are always combined in device order: every replica gets the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from dataflow import switches
from dataflow.builder import Builder
from dataflow.ir import Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.movement import Concat, Reshape, Slice
from placement.layouts import Split

# Below this, the second round of messages costs more than the bytes that it saves: at 10 GB/s it
# is one 25 µs message's worth.
_SCATTER_FROM_BYTES = 256 << 10


def all_gather(emit: Builder, pieces: Sequence[Node], axis: int, devices: int) -> list[Node]:
    """The pieces joined along `axis`, on each device."""
    return [Concat(axis).lower(emit.on(device), *pieces) for device in range(devices)]


def all_reduce(
    emit: Builder, terms: Sequence[Node], combine: Primitive, devices: int
) -> list[Node]:
    """The terms combined, on each device."""
    is_large = len(terms) > 2 and terms[0].type.nbytes >= _SCATTER_FROM_BYTES
    if is_large and switches.enabled("reduce_scatter"):
        return _scatter_then_gather(emit, terms, combine, devices)
    return [_combined(emit.on(device), terms, combine) for device in range(devices)]


def _combined(emit: Builder, terms: Sequence[Node], combine: Primitive) -> Node:
    return reduce(lambda total, term: emit(combine, total, term), terms)


def _scatter_then_gather(
    emit: Builder, terms: Sequence[Node], combine: Primitive, devices: int
) -> list[Node]:
    """Each device combines one slice, so about twice the tensor reaches it, however many there are."""
    type = terms[0].type
    bounds = Split.by_weights(0, type.size, [1] * devices).bounds
    flat = [Reshape((type.size,)).lower(emit.on(term.device), term) for term in terms]
    totals = []
    for owner in range(devices):
        cut = Slice(((bounds[owner], bounds[owner + 1], 1),))
        slices = [cut.lower(emit.on(term.device), term) for term in flat]
        totals.append(_combined(emit.on(owner), slices, combine))
    joined = all_gather(emit, totals, 0, devices)
    return [Reshape(type.shape).lower(emit.on(device), x) for device, x in enumerate(joined)]
