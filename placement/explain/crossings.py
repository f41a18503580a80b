"""Where in the user's graph each tensor passes from one device to another.

Every byte that is sent is in exactly one crossing. A tensor that several ops read on the other
device crosses once, on its way to the first of them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from placement.explain.described import Described, Op, Transfer

# Views and merged ops may stand between a value and its reader, but never many.
_FARTHEST = 200


@dataclass
class Crossing:
    op: str  # whose value it is
    # The edge of the graph that it takes. A collective's stays within its op, which is both ends.
    tail: str
    head: str
    source: int
    destination: int
    collective: int | None
    bytes: int = 0
    messages: int = 0


def crossings(plan: Described) -> list[Crossing]:
    found: dict[tuple[str, int, int, int | None], Crossing] = {}
    for x in plan.transfers:
        if x.op is None or x.source is None or x.destination is None:
            continue
        parts = [(x.op, x.bytes)]
        if bucket := plan.bucket(x):
            parts = [(m.op, x.bytes * m.bytes // max(bucket.bytes, 1)) for m in bucket.members]
            parts[-1] = parts[-1][0], x.bytes - sum(nbytes for _, nbytes in parts[:-1])
        for op, nbytes in parts:
            if (key := (op, x.source, x.destination, x.collective)) not in found:
                ends = _edge(plan, op, x) if x.collective is None else (op, op)
                found[key] = Crossing(op, *ends, x.source, x.destination, x.collective)
            found[key].bytes += nbytes
            found[key].messages += 1
    return list(found.values())


def _edge(plan: Described, op: str, transfer: Transfer) -> tuple[str, str]:
    """On the shortest way from the op to a reader, the first edge that reaches its device."""
    if op in transfer.readers:
        return op, op
    for wanted in (transfer.readers[:1], transfer.readers):
        if path := _path(plan, op, wanted, transfer.destination):
            arrived = (at for at, x in enumerate(path) if transfer.destination in x.devices)
            at = next(arrived, len(path) - 1)
            return path[at - 1].name if at else op, path[at].name
    # A rewrite made it an operand of an op that did not read it.
    return op, transfer.readers[0] if transfer.readers else op


def _path(plan: Described, op: str, wanted: list[str], device: int | None) -> list[Op]:
    """The ops that lead from one to any that is wanted, or else to any on the device."""
    seen, paths = {op}, deque[tuple[str, list[Op]]]([(op, [])])
    while paths and len(seen) < _FARTHEST:
        name, path = paths.popleft()
        for reader in plan.readers.get(name, ()):
            if reader.name in wanted if wanted else device in reader.devices:
                return [*path, reader]
            if reader.name not in seen:
                seen.add(reader.name)
                paths.append((reader.name, [*path, reader]))
    return []


def edges(plan: Described) -> Iterator[tuple[Op, Op, int]]:
    """Each op and a reader of it, with the bytes that cross there. A collective is a loop."""
    moved = {(name, op.name): 0 for op in plan.ops for name in op.inputs}
    for x in crossings(plan):
        moved[x.tail, x.head] = moved.get((x.tail, x.head), 0) + x.bytes
    for (tail, head), nbytes in moved.items():
        if tail in plan.by_name and head in plan.by_name:
            yield plan.by_name[tail], plan.by_name[head], nbytes
