"""Decides how each variable gets its new value after the commit.

At best the kernel that computes the value runs then, and writes straight into the variable, so
that state needs no second copy. Otherwise the value is computed before, and copied in.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from dataflow import switches
from dataflow.ir import Node
from dataflow.primitives.boundary import Read, Write
from placement.kernel import Group

# One device's copy of a variable.
Copy = tuple[str, int | None]


def copy_of(node: Node) -> Copy | None:
    primitive = node.primitive
    return (primitive.variable, node.device) if isinstance(primitive, Read | Write) else None


class Updates:
    def __init__(
        self,
        groups: Sequence[Group],
        other_readers: Sequence[Node],
        writes: Sequence[Node],
        holder: Mapping[Node, Node],
    ) -> None:
        self._holder = holder
        self._write_of = {holder[write.inputs[0]]: write for write in writes}
        everyone: list[Group | Node] = [*groups, *other_readers, *writes]
        self._readers = Counter(holder[x] for reader in everyone for x in reader.inputs)

        candidates = [g for g in groups if switches.enabled("in_place") and self._only_updates(g)]
        late_readers: dict[Copy | None, set[Group]] = defaultdict(set)
        for group in candidates:
            for operand in group.inputs:
                late_readers[copy_of(holder[operand])].add(group)
        # Each kernel that runs after the commit, with the Write of each of its outputs.
        self.in_place: dict[Group, list[Node]] = {}
        for group in candidates:
            targets = [self._write_of[node] for node in group.outputs]
            if all(late_readers[copy_of(write)] <= {group} for write in targets):
                self.in_place[group] = targets
        self.before_commit = [group for group in groups if group not in self.in_place]

        done = {write for targets in self.in_place.values() for write in targets}
        changed = [w for w in writes if copy_of(holder[w.inputs[0]]) != copy_of(w)]
        # Writes that copy their value in, after the kernels above.
        self.copied = [write for write in changed if write not in done]
        # Of those, the ones whose value is another variable that is being written. It is set aside.
        overwritten = set(map(copy_of, changed))
        self.staged = [w for w in self.copied if self._local_source(w) in overwritten]

    def _local_source(self, write: Node) -> Copy | None:
        held = self._holder[write.inputs[0]]
        return copy_of(held) if held.device == write.device else None

    def _only_updates(self, group: Group) -> bool:
        """Whether each output goes to one local variable alone, whose old value it may overwrite."""
        writes = [self._write_of.get(node) for node in group.outputs]
        targets = {copy_of(w) for w in writes if w is not None and w.device == group.device}
        return (
            len(targets) == len(group.outputs)
            and all(self._readers[node] == 1 for node in group.outputs)
            and all(
                operand in group.overwritable
                for operand in group.inputs
                if copy_of(self._holder[operand]) in targets
            )
        )
