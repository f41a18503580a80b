"""Binds a program that has symbolic sizes to those of each run.

Its buffers and slots have room to spare. Until a size outgrows them, binding it changes only the
launches' arguments, and how much of each slot is read or sent.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from dataflow.core.shapes import Size
from dataflow.support.symbolic.formulas import REMEMBERED_SIZES, compiled
from dataflow.support.symbolic.size import varies
from placement.schedule.program import Program
from workers.runtime.assignment import Assignment
from workers.runtime.slot_layout import SlotLayout, with_room_to_grow


class Sizing:
    def __init__(self, assignment: Assignment, slots: Mapping[int, np.ndarray]) -> None:
        self.sizes = assignment.sizes
        # The part of each slot that this run uses, and the messages that are made of those parts.
        self.slots, self.whole_slots = dict(slots), slots
        self._payloads: list[dict[int, np.ndarray]] = []
        self._layout = SlotLayout(assignment.edges, len(self.sizes))
        self._capacities: Sequence[int] = ()
        self._fitting: set[Sequence[int]] = set()
        self._cut_slots()

    def capacities(self, program: Program, spare: int) -> dict[Size, int]:
        """The bytes to allocate for each symbolic size of a buffer, within `spare` more in all."""
        sizes = [buffer.nbytes for buffer in program.buffers if varies(buffer.nbytes)]
        distinct = list(dict.fromkeys(sizes))
        self._needs = compiled(distinct)
        needs = dict(zip(distinct, self._needs(self.sizes), strict=True))
        extra = {size: with_room_to_grow(need) - need for size, need in needs.items()}
        share = min(max(spare, 0) / max(sum(map(extra.__getitem__, sizes)), 1), 1)
        self._capacities = [needs[size] + int(extra[size] * share) for size in distinct]
        return dict(zip(distinct, self._capacities, strict=True))

    def has_fitted(self, sizes: Sequence[int]) -> bool:
        return sizes in self._fitting

    def fits(self, sizes: Sequence[int]) -> bool:
        if not self.has_fitted(sizes):
            if not all(map(operator.le, self._needs(sizes), self._capacities)):
                return False
            if len(self._fitting) >= REMEMBERED_SIZES:
                self._fitting.clear()
            self._fitting.add(sizes)
        return True

    def resize(self, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self._cut_slots()

    def follow(self, payload: dict[int, np.ndarray]) -> None:
        """Keep a message's slots at each run's lengths."""
        self._payloads.append(payload)

    def late(self, bind: Callable[[], Iterable[Callable[[], object]]]) -> Callable[[], None]:
        """An action that does those which `bind` gives. It asks again when the sizes change."""
        bound_for: Sequence[int] = ()
        actions: list[Callable[[], object]] = []

        def act() -> None:
            nonlocal bound_for
            if bound_for is not self.sizes:
                actions[:], bound_for = bind(), self.sizes
            for action in actions:
                action()

        return act

    def _cut_slots(self) -> None:
        slots, whole = self.slots, self.whole_slots
        for edge, nbytes in zip(self._layout.varying, self._layout.needs(self.sizes), strict=True):
            slots[edge] = whole[edge][:nbytes]
        for payload in self._payloads:
            for edge in payload:
                payload[edge] = slots[edge]
