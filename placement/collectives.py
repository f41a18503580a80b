"""Collectives, written as ordinary nodes whose inputs lie on other devices.

Partitioning turns those inputs into sends and receives, so a collective is verified, simulated and
drawn like anything else. Terms are combined in a fixed order, so all replicas get the same bits.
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
    emit: Builder, terms: Sequence[Node], combine: Primitive, hosts: Sequence[int]
) -> list[Node]:
    """The terms combined, for each device. `hosts` numbers each device's host.

    Across hosts, each host combines its own terms first, and one of its devices exchanges that sum
    for all of them. A device's result may then lie on that one.
    """
    if len(set(hosts)) == 1 or not switches.enabled("reduce_by_host"):
        return _exchange(emit, terms, combine, range(len(hosts)))
    own: dict[int, list[Node]] = {}
    for term in terms:
        own.setdefault(hosts[term.device or 0], []).append(term)
    speakers = {host: hosts.index(host) for host in hosts}
    speakers |= {host: each[0].device or 0 for host, each in own.items()}
    sums = [_combined(emit.on(speakers[host]), each, combine) for host, each in own.items()]
    totals = _exchange(emit, sums, combine, list(speakers.values()))
    total_on = dict(zip(speakers, totals, strict=True))
    return [total_on[host] for host in hosts]


def _exchange(
    emit: Builder, terms: Sequence[Node], combine: Primitive, devices: Sequence[int]
) -> list[Node]:
    is_large = len(terms) > 2 and terms[0].type.nbytes >= _SCATTER_FROM_BYTES
    if is_large and switches.enabled("reduce_scatter"):
        return _scatter_then_gather(emit, terms, combine, devices)
    return [_combined(emit.on(device), terms, combine) for device in devices]


def _combined(emit: Builder, terms: Sequence[Node], combine: Primitive) -> Node:
    return reduce(lambda total, term: emit(combine, total, term), terms)


def _scatter_then_gather(
    emit: Builder, terms: Sequence[Node], combine: Primitive, devices: Sequence[int]
) -> list[Node]:
    """Each device combines one slice, so about twice the tensor reaches it at any count."""
    type = terms[0].type
    bounds = Split.by_weights(0, type.size, [1] * len(devices)).bounds
    flat = [Reshape((type.size,)).lower(emit.on(term.device), term) for term in terms]
    totals = []
    for number, owner in enumerate(devices):
        cut = Slice(((bounds[number], bounds[number + 1], 1),))
        slices = [cut.lower(emit.on(term.device), term) for term in flat]
        totals.append(_combined(emit.on(owner), slices, combine))
    return [
        Reshape(type.shape).lower(emit, Concat(0).lower(emit.on(device), *totals))
        for device in devices
    ]
