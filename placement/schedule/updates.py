"""Decides how each variable gets its new value after the commit.

At best the kernel that computes the value runs then, and writes straight into the variable, so
that state needs no second copy. Otherwise the value is computed before, and copied in.

Where memory is short, a kernel that only feeds such an update, and makes more than it reads, waits
for the commit too. A model's weight gradients then exist one at a time, not all at once. And a
kernel that reads more than it makes does not wait, since it would keep its activations to the end.

Several scatters into one table all wait for the commit, and each writes into the variable.

A scatter whose result the run reads, as attention reads a cache, cannot wait. It writes into the
variable at once, and the rows that it replaces are kept, to be put back if the run does not commit.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from dataflow.ir.control import ConfinedWrite
from dataflow.ir.nodes import Node
from dataflow.primitives.boundary import Piece, Read, Write
from dataflow.primitives.indexing import Scatter
from dataflow.primitives.standalone import Standalone
from dataflow.support import switches
from dataflow.support.symbolic.example import estimating
from dataflow.support.traversal import reachable
from placement.fusion.kernel import Group

# One device's copy of a variable, or of a region of it.
_Replica = tuple[str, Piece | None, int | None]


def _replica_of(node: Node) -> _Replica | None:
    primitive = node.primitive
    if not isinstance(primitive, Read | Write):
        return None
    return primitive.variable, primitive.region, node.device


class Updates:
    def __init__(
        self,
        groups: Sequence[Group],
        other_readers: Sequence[Node],
        writes: Sequence[Node],
        storage: Mapping[Node, Node],
        *,
        lean: bool = False,
    ) -> None:
        self._storage = storage
        self._written = set(map(_replica_of, writes))
        self._write_of = {storage[write.inputs[0]]: write for write in writes}
        everyone: list[Group | Node] = [*groups, *other_readers, *writes]
        self._readers = Counter(storage[x] for reader in everyone for x in reader.inputs)

        candidates = list(
            filter(self._only_updates, groups if switches.enabled("in_place") else ())
        )
        candidates = [group for group in candidates if not (lean and self._shrinks(group))]
        maker = {node: group for group in groups for node in group.outputs}
        chains = {group: self._scatters_before(group, maker) for group in candidates}
        late_readers: dict[_Replica | None, set[Group]] = defaultdict(set)
        for group in candidates:
            for operand in (x for link in (*chains[group], group) for x in link.inputs):
                late_readers[_replica_of(storage[operand])].add(group)
        # Each kernel that runs after the commit, with the Write of each of its outputs.
        self.in_place: dict[Group, list[Node]] = {}
        for group in candidates:
            targets = [self._write_of[node] for node in group.outputs]
            if all(late_readers[_replica_of(write)] <= {group} for write in targets):
                self.in_place[group] = targets
        # For each of those, the kernels that run just before it.
        self.deferred = {
            update: chains[update] or (self._feeders(update, maker) if lean else [])
            for update in self.in_place
        }
        # Those of them that write into the update's variable too.
        self.chained = {link for update in self.in_place for link in chains[update]}
        late = {*self.in_place, *(group for each in self.deferred.values() for group in each)}
        self.before_commit = [group for group in groups if group not in late]

        # The scatters that change their variables before the commit, each with its Write.
        self.early = {
            scatter: write
            for write in (writes if switches.enabled("in_place") else ())
            if (scatter := maker.get(storage[write.inputs[0]])) and scatter not in late
            if self._may_go_early(scatter, write, everyone, maker)
        }
        done = {*self.early.values(), *(x for targets in self.in_place.values() for x in targets)}
        self._late_work: list[Group | Node] = [group for group in groups if group in late]
        self._late_work += [write for write in writes if write not in done]
        changed = [w for w in writes if _replica_of(storage[w.inputs[0]]) != _replica_of(w)]
        # Writes that copy their value in, after the kernels above.
        self.copied = [write for write in changed if write not in done]
        # Of those, the ones whose value is another variable that is being written. It is set aside.
        overwritten = set(map(_replica_of, changed))
        self.staged = [w for w in self.copied if self._local_source(w) in overwritten]

    def needed_at_commit(self) -> Iterator[tuple[Node, int]]:
        """Each value that a device must have before it commits."""
        made_late = {x for each in self.deferred.values() for group in each for x in group.outputs}
        for work in self._late_work:
            for node in map(self._storage.__getitem__, work.inputs):
                if node not in made_late:
                    yield node, work.device or 0

    def _may_go_early(
        self,
        group: Group,
        write: Node,
        everyone: Sequence[Group | Node],
        maker: Mapping[Node, Group],
    ) -> bool:
        """Whether it scatters into the variable, after all else that reads the old value."""
        table = self._overwritten(group)
        scatters = [x.primitive for x in group.nodes if isinstance(x.primitive, Scatter)]
        if (
            not (table and scatters)
            or scatters[0].start
            or isinstance(write.primitive, ConfinedWrite)
        ):
            return False
        if _replica_of(table) != _replica_of(write) or group.device != write.device:
            return False
        if self._readers[table] == 1:
            return True

        def held(work: Group | Node) -> Iterator[Node]:
            return map(self._storage.__getitem__, work.inputs)

        first: list[Group | Node] = [group]
        behind = reachable(first, lambda work: (maker.get(x, x) for x in held(work)))
        return all(work in behind for work in everyone if table in held(work))

    def _scatters_before(self, update: Group, maker: Mapping[Node, Group]) -> list[Group]:
        """The scatters that lead from a variable to this last one into it, the first one first."""
        target = _replica_of(self._write_of[update.outputs[0]])
        links = [update]
        while (table := self._overwritten(links[-1])) and _replica_of(table) != target:
            if table not in maker or self._readers[table] > 1 or table.device != update.device:
                return []
            links.append(maker[table])
        # Only the first may read the variable, since the others would find it changed.
        reads = sum(_replica_of(self._storage[x]) == target for link in links for x in link.inputs)
        return links[:0:-1] if table and reads == 1 else []

    def _overwritten(self, group: Group) -> Node | None:
        """The table of a kernel that changes only a part of it."""
        if not any(isinstance(node.primitive, Standalone) for node in group.nodes):
            return None
        return next((self._storage[node] for node in group.overwritable), None)

    @estimating()
    def _feeders(self, update: Group, maker: Mapping[Node, Group]) -> list[Group]:
        """The kernels that save memory by waiting for this update, and can."""
        read = Counter(self._storage[operand] for operand in update.inputs)
        return [
            group
            for group in dict.fromkeys(maker[node] for node in read if node in maker)
            if group.device == update.device
            and all(self._readers[node] == read[node] for node in group.outputs)
            and self._written.isdisjoint(_replica_of(self._storage[x]) for x in group.inputs)
            and sum(x.type.nbytes for x in group.outputs) > sum(x.type.nbytes for x in group.inputs)
        ]

    @estimating()
    def _shrinks(self, update: Group) -> bool:
        """Whether it sums computed values that are larger than its results."""
        shapes = {node.type.shape for node in update.outputs}
        summed = (
            x for x in update.inputs if self._storage[x].inputs and x.type.shape not in shapes
        )
        return sum(x.type.nbytes for x in summed) > sum(x.type.nbytes for x in update.outputs)

    def _local_source(self, write: Node) -> _Replica | None:
        held = self._storage[write.inputs[0]]
        return _replica_of(held) if held.device == write.device else None

    def _only_updates(self, group: Group) -> bool:
        """Whether each output goes only to one local variable, which it may overwrite."""
        if group.outputs[0] not in self._write_of:
            return False
        writes = [self._write_of.get(node) for node in group.outputs]
        targets = {_replica_of(w) for w in writes if w is not None and w.device == group.device}
        return (
            len(targets) == len(group.outputs)
            and all(self._readers[node] == 1 for node in group.outputs)
            and all(
                operand in group.overwritable
                for operand in group.inputs
                if _replica_of(self._storage[operand]) in targets
            )
        )
