"""Ties a trace's state to the Variables of a store, and keeps it tied from call to call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from operator import attrgetter

import torch

from dataflow.core.variables import Variable
from dataflow.torch.capture.arguments import Arguments
from dataflow.torch.capture.program import Program, program_for
from dataflow.torch.capture.trace import Place, State, Trace
from dataflow.torch.state import cells, made
from dataflow.torch.state.cells import Cell, Geometry
from dataflow.torch.state.made import Reusable
from dataflow.torch.state.store import Store

_STAMP = attrgetter("stamp")


class Binding:
    """While no cell's stamp changes, a call has nothing to do for its state."""

    def __init__(self, trace: Trace, name: str) -> None:
        self._trace, self._name = trace, name
        count = len(trace.state)
        self.cells: list[Cell] = []
        self.written: set[Cell] = set()
        self._stamps: list[int] = []
        self._variables: list[Variable | None] = [None] * count
        # The places that may hold other tensors in each call, and the ids of those that they held.
        self._movable = [
            (at, x) for at, each in enumerate(trace.state) for x in each.places if not x.tensor
        ]
        self._held: list[int] = []
        # The indexes of the cells that need attention before the next run.
        self._pending: set[int] = set()
        self._turns = [[Reusable(x.name, x.geometry) for _ in range(2)] for x in trace.made]
        self.made: list[Reusable] = []
        self.store: Store | None = None
        self.program: Program | None = None
        self._programs: dict[tuple[int, ...], Program] = {}

    def locate(self, call: Arguments) -> bool:
        """Find the state's cells. False if they are not laid out as they were in the trace."""
        state = self._trace.state
        held = [id(_tensor(place, call)) for _, place in self._movable]
        stamps = list(map(_STAMP, self.cells))
        if stamps == self._stamps and held == self._held and len(stamps) == len(state):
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

    def home(self) -> Store | None:
        """The store that has most of the state."""
        if not self._pending and self.store is not None and self.store.is_open:
            return self.store
        stores = Counter(x.store for x in self.cells if x.store is not None and x.store.is_open)
        return max(stores, key=stores.__getitem__, default=None)

    def bind(self, store: Store) -> None:
        """Make the Variables current, and convert the graph for them if that is yet to do."""
        state, is_moving = self._trace.state, store is not self.store
        if is_moving:
            self._pending, self._programs = set(range(len(state))), {}
        pending, before = sorted(self._pending), self._variables.copy() if self._pending else None
        if pending:
            self._assign(store, pending)
        renewed = self._claim(store, is_moving)
        if store.orphans:
            store.free_orphans()
        if renewed is not None or before not in (None, self._variables) or self.program is None:
            self.program = None
            outputs = [x.cell.variable for x in self.made if x.cell and x.cell.variable is not None]
            key = tuple(map(id, (*self._variables, *outputs)))
            if key not in self._programs:
                variables = [x for x in self._variables if x is not None]
                self._programs[key] = program_for(
                    self._trace, store, self._name, variables, outputs
                )
            self.program = self._programs[key]
        self.store = store

    def run(self, action: Callable[[], dict]) -> dict:
        """Whether or not the run commits, the Variables have the values from here on."""
        touched = [self.cells[at] for at in self._pending]
        written = [x for x in touched if x in self.written]
        for cell in written:
            cell.is_stale = True
        try:
            return action()
        finally:
            self._pending = {at for at in self._pending if not self.cells[at].is_watched}
            if written:
                cells.fetch_open([x for x in written if not x.is_watched])

    def _assign(self, store: Store, pending: list[int]) -> None:
        state, moving = self._trace.state, [self.cells[at] for at in pending]
        for other in {x.store for x in moving} - {store, None}:
            assert other is not None
            other.evict([x for x in moving if x.store is other])
        taken = {id(x.variable) for x in self.cells if x.store is store}
        for at, cell in zip(pending, moving, strict=True):
            last = self._variables[at]
            preferred = None if id(last) in taken else last
            self._variables[at] = store.assign(cell, state[at].name, preferred)
            taken.add(id(cell.variable))
        store.send(moving)
        for at in pending:
            self._stamps[at] = self.cells[at].stamp

    def _claim(self, store: Store, is_moving: bool) -> list[Cell] | None:
        """Find a tensor for each that the function makes. None if they are the last call's."""
        if not self._trace.made:
            return None
        chosen, renewed = [], []
        for at, each in enumerate(self._trace.made):
            owner = each.owner() if each.owner else None
            if owner is None:
                # One of the two is this call's input.
                first, second = self._turns[at]
                reusable = second if first.cell in self.cells else first
            else:
                reusable = (
                    self.made[at]
                    if self.made
                    else made.gradient_of(owner, each.name, each.geometry)
                )
            cell = reusable.cell
            if not reusable.is_free(owner) or cell.store is not store or cell in self.written:  # type: ignore[union-attr]
                renewed.append(reusable.renew(store, self.written))
            chosen.append(reusable)
        if renewed:
            store.send((), renewed)
        variables = [id(x.cell.variable) for x in chosen]  # type: ignore[union-attr]
        is_same, self.made, self._outputs = (
            variables == getattr(self, "_outputs", None),
            chosen,
            variables,
        )
        return None if is_same and not is_moving else renewed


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
