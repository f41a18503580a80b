"""Ties a trace's state to the Variables of a store, and keeps it tied from call to call."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable
from operator import attrgetter, is_
from typing import Any

import torch

from dataflow.torch.calls.program import Program, program_for
from dataflow.torch.capture.arguments import Arguments
from dataflow.torch.capture.trace import UNNAMED, Place, State, Trace
from dataflow.torch.state import cells, made
from dataflow.torch.state.cells import Cell, Geometry
from dataflow.torch.state.made import Reusable
from dataflow.torch.state.seals import Seals
from dataflow.torch.state.store import Store

GRAD, _CELL, _STAMP = map(attrgetter, ("grad", "cell", "stamp"))


class Binding:
    """While no cell's stamp changes, a call has nothing to do for its state."""

    def __init__(self, trace: Trace, name: str) -> None:
        self._trace, self._name = trace, name
        self.cells: list[Cell] = []
        self.written: set[Cell] = set()
        self._stamps: list[int] = []
        # The latest stamp of any cell when those were last seen to be current.
        self._as_of = -1
        self._variables: list[Any] = [None] * len(trace.state)
        # The places that may hold other tensors in each call, and the ids of those that they held.
        self._movable = [
            (at, x) for at, each in enumerate(trace.state) for x in each.places if not x.tensor
        ]
        self._held: list[int] = []
        # The indexes of the cells that need attention before the next run.
        self._pending: set[int] = set()
        # The cells that were given their Variables here, by index.
        self._adopted: dict[int, Cell] = {}
        self.made = [made.reusable(x.name, x.geometry, x.owner and x.owner()) for x in trace.made]
        # What is no gradient is the next call's input, so two tensors take turns.
        self._turns = {
            at: (self.made[at], Reusable(x.name, x.geometry))
            for at, x in enumerate(trace.made)
            if x.owner is None
        }
        self._outputs: list[Any] = [None] * len(trace.made)
        self._owners: list[Any] = [x.owner for x in trace.made if x.owner]
        self._gradients = [y for x, y in zip(trace.made, self.made, strict=True) if x.owner]
        # What was last seen of the made tensors when all could be given out.
        self._free: Any = None
        self._seals = Seals()
        self.store: Store | None = None
        self.program: Program | None = None
        self._programs: dict[tuple[int, ...], Program] = {}

    def locate(self, call: Arguments) -> bool:
        """Find the state's cells. False if they are not laid out as they were in the trace."""
        state = self._trace.state
        self._seals.check()
        held = [id(_tensor(place, call)) for _, place in self._movable]
        latest = Cell.latest_stamp
        stamps = self._stamps if latest == self._as_of else list(map(_STAMP, self.cells))
        is_same = stamps is self._stamps or stamps == self._stamps
        if is_same and held == self._held and len(stamps) == len(state):
            self._as_of = latest
            if not self._pending:
                return True
            changed = set(self._pending)
        elif not self.cells:
            changed = set(range(len(state)))
        else:
            changed = {at for at, x in enumerate(stamps) if x != self._stamps[at]} | self._pending
            moves = zip(self._movable, held, self._held, strict=True)
            changed |= {at for (at, _), now, before in moves if now != before}
        found: list[Cell] = self.cells.copy() or [None] * len(state)  # type: ignore[list-item]
        for at in changed:
            if (cell := _cell(state[at], call)) is None:
                return False
            found[at] = cell
        if found != self.cells:
            if len(set(found)) < len(found):
                return False
            self.written = {x for x, y in zip(found, state, strict=True) if y.output is not None}
        self.cells, self._held, self._pending = found, held, changed
        self._stamps = list(map(_STAMP, found))
        return True

    def by_name(self) -> dict[str, Cell]:
        """The cells of the parameters and the optimisers' state, as the last call found them."""
        pairs = zip(self._trace.state, self.cells, strict=False)
        return {x.name: cell for x, cell in pairs if x.name != UNNAMED and x.places[0].tensor}

    def home(self) -> Store | None:
        """The store that has most of the state."""
        if not self._pending and self.store is not None and self.store.is_open:
            return self.store
        stores = Counter(x.store for x in self.cells if x.store is not None and x.store.is_open)
        return max(stores, key=stores.__getitem__, default=None)

    def bind(self, store: Store) -> None:
        """Make the Variables current, and convert the graph for them if that is yet to do."""
        if store is not self.store:
            self._pending, self._programs, self.program = set(range(len(self.cells))), {}, None
            store.free_orphans()
        if self._pending:
            self._assign(store, sorted(self._pending))
        if self._trace.made:
            self._claim(store)
        store.revive(self._outputs)
        if store.orphans:
            store.free_orphans()
        if self.program is None:
            key = tuple(map(id, (*self._variables, *self._outputs)))
            if key not in self._programs:
                self._programs[key] = program_for(
                    self._trace, store, self._name, self._variables, self._outputs
                )
            self.program = self._programs[key]
        self.store = store

    def run(self, action: Callable[[], dict]) -> dict:
        """Whether or not the run commits, the Variables have the values from here on."""
        touched = [self.cells[at] for at in self._pending]
        written = [x for x in touched if x in self.written]
        for cell in written:
            cell.unseal()
            cell.is_stale = True
        try:
            results = action()
            for cell in written:
                cell.discard_bytes()
            return results
        finally:
            self._pending = {at for at in self._pending if not self.cells[at].is_watched}
            if written:
                cells.fetch_open([x for x in written if not x.is_watched])

    def _assign(self, store: Store, pending: list[int]) -> None:
        state, moving = self._trace.state, [self.cells[at] for at in pending]
        for other in {x.store for x in moving} - {store, None}:
            assert other is not None
            other.move_out([x for x in moving if x.store is other])
            other.free_orphans()
        for at, cell in zip(pending, moving, strict=True):
            last, earlier = self._variables[at], self._adopted.get(at)
            if cell.store is not store:
                self._adopted[at] = cell
                # A tensor that takes another's place takes its Variable, and so needs no new plan.
                store.assign(cell, state[at].name, last, None if earlier in self.cells else earlier)
            if cell.variable is not last:
                self._variables[at], self.program = cell.variable, None
        store.send(moving)
        self._seals = Seals(self.cells)
        for at in pending:
            self._stamps[at] = self.cells[at].stamp

    def _claim(self, store: Store) -> None:
        """Find a tensor for each that the function makes."""
        is_settled = store is self.store and not self._pending and self._free is not None
        if is_settled and self._free == self._signature():
            return
        renewed = []
        for at, each in enumerate(self._trace.made):
            owner = each.owner() if each.owner else None
            if at in self._turns:
                first, second = self._turns[at]
                self.made[at] = second if first.cell in self.cells else first
            reusable = self.made[at]
            cell = reusable.cell
            if (
                not (cell and cell.store is store and reusable.is_free(owner))
                or cell in self.written
            ):
                renewed.append(cell := reusable.renew(store, self.written))
            if cell.variable is not self._outputs[at]:
                self._outputs[at], self.program = cell.variable, None
        if renewed:
            store.send((), renewed)
        self._free = None if self._turns else self._signature()

    def _signature(self) -> Any:
        """All that `_claim` looks at, read with no Python for each tensor."""
        found = list(map(_CELL, self.made))
        return found, list(map(_STAMP, found)), self._owned(), made.references(self.made)

    def _owned(self) -> list[bool]:
        owners = map(operator.call, self._owners)
        return list(map(is_, map(GRAD, owners), map(made.TENSOR, self._gradients)))

    def set_gradients(self) -> None:
        if not all(self._owned()):
            for owner, reusable in zip(
                map(operator.call, self._owners), self._gradients, strict=True
            ):
                owner.grad = reusable.tensor


def _tensor(place: Place, call: Arguments) -> torch.Tensor | None:
    if place.tensor:
        return place.tensor()
    if place.owner:
        return None if (owner := place.owner()) is None else owner.grad
    assert place.argument is not None
    return call.tensors[place.argument]


def _cell(state: State, call: Arguments) -> Cell | None:
    found = set()
    for place in state.places:
        tensor = _tensor(place, call)
        if tensor is None or cells.unsupported(tensor) or Geometry.of(tensor) != place.geometry:
            return None
        cell = cells.cell_of(tensor)
        if state.is_replaced and len(state.places) == 1 and cell.is_shared():
            cell.open()
            tensor.data = tensor.detach().clone()
            cell = cells.cell_of(tensor)
        found.add(cell)
    return found.pop() if len(found) == 1 and cell.layout == state.layout else None
