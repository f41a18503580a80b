"""A Session, and the Variables in it that stand for PyTorch's tensors."""

from __future__ import annotations

import atexit
import dataclasses
import os
import weakref
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from dataflow.api import upper_layers
from dataflow.core.graph import Graph
from dataflow.core.variables import Variable
from dataflow.errors import BadTypeError, DataflowError
from dataflow.models.session import open_session
from dataflow.ops.creation import zeros
from dataflow.support import spool
from dataflow.support.file_arrays import Array, FileArray
from dataflow.support.progress import charged
from dataflow.torch import internals, loaders
from dataflow.torch.refusals import refusal
from dataflow.torch.state import cells
from dataflow.torch.state.cells import LOCK, Cell
from dataflow.torch.types import dtype_of

# A store lives as long as a function or a tensor needs it.
_STORES: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()


def store_for(options: Mapping[str, Any]) -> Store:
    """The one that all functions with these options share."""
    options = completed(options)
    # Strategies and devices are values, though two that are alike are separate objects.
    key = repr(options)
    with LOCK:
        if (store := _STORES.get(key)) is None or not store.is_open:
            store = _STORES[key] = Store(options)
        return store


def completed(options: Mapping[str, Any]) -> dict[str, Any]:
    """All of a Session's options, in one spelling. It raises the error that opening one would."""
    known = upper_layers.load("workers.config:ClientOptions")
    names = [x.name for x in dataclasses.fields(known)]
    if unknown := sorted(options.keys() - set(names)):
        raise BadTypeError(f"There is no option {unknown[0]!r}. There are {', '.join(names)}.")
    checked = known(**options)
    if isinstance(checked.devices, tuple):
        checked.devices = list(checked.devices)
    if checked.logdir is not None:
        checked.logdir = os.path.abspath(checked.logdir)
    count = len(checked.devices) if isinstance(checked.devices, list) else checked.devices
    if checked.strategy is None and count != 1:
        checked.strategy = upper_layers.load("placement.strategies.auto.search:AutoStrategy")()
    return {name: getattr(checked, name) for name in names}


def any_is_open() -> bool:
    return any(store.is_open for store in _STORES.values())


class Store:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.graph, self._process = Graph(), os.getpid()
        self.session: Any = open_session(self.graph, **options)
        self.session._before_closing = self._hand_back
        if options["logdir"] is not None:
            loaders.time_on_this_thread()
        # Converted graphs, by their structure and their Variables.
        self.programs: dict[Hashable, Any] = {}
        # Cells whose storages have gone.
        self.orphans: deque[Cell] = deque()
        self._cells: dict[Variable, Cell] = {}
        # Variables that hold nothing, by name and type. Using one again saves planning again.
        self._spare: dict[Hashable, list[Variable]] = {}
        self._kinds: dict[Variable, Hashable] = {}
        # Those that no run has written.
        self._zeros: set[Variable] = set()
        # Those that were last written from the host, whose bytes the Session may still refer to.
        self._given: set[Any] = set()

    @property
    def is_open(self) -> bool:
        return bool(self.session._is_open)

    @property
    def _is_forked(self) -> bool:
        return os.getpid() != self._process

    def assign(
        self, cell: Cell, name: str, preferred: Variable | None = None, heir_of: Cell | None = None
    ) -> Variable:
        """The cell's Variable here. It takes `preferred` if that is free, or is `heir_of`'s."""
        if cell.store is self:
            assert cell.variable is not None
            return cell.variable
        if cell.store is not None:
            cell.store.evict([cell])
        kind: Hashable = name, cell.layout.dtype, cell.layout.shape
        holder = None if preferred is None else self._cells.get(preferred)
        if holder and (holder is heir_of or holder.storage is None):
            self.evict([holder])
        if preferred is not None and preferred in self._kinds and preferred not in self._cells:
            kind = self._kinds[preferred]
            self._spare[kind].remove(preferred)
            variable = preferred
        elif self._spare.get(kind):
            variable = self._spare[kind].pop(0)
        else:
            with self.graph.as_default():
                dtype, shape, *_ = cell.layout
                first = zeros((*shape, *[2] * dtype.is_complex), dtype_of(dtype.to_real()))
                variable = Variable(first, name=name.replace(".", "/").replace(":", "_"))
            self._kinds[variable] = kind
            self._zeros.add(variable)
        if not _is_elsewhere(cell):
            cell.open()
        cell.move(self, variable)
        self._cells[variable] = cell
        return variable

    def send(self, read: Sequence[Cell], overwritten: Sequence[Cell] = ()) -> None:
        """Give the Variables of these cells what Python has written, and watch them again."""
        cells.fetch([x for x in read if x.is_blank and x.variable not in self._zeros])
        if stored := {cell: _real(cell.stored) for cell in read if cell.stored is not None}:
            self.session._assign_variables({_name(cell): x for cell, x in stored.items()})
            for cell in stored:
                cell.is_uploaded, cell.stored = True, None
        for cell in read:
            cell.check_seal()
            if cell.is_watched and not cell.is_stale and not cell.is_uploaded:
                cell.open()
        changed = [cell for cell in read if cell.differs()]
        if changed:
            self.write({cell: cell.array() for cell in changed})
        left_open = [cell for cell in read if not (cell.is_watched or cell.watch())]
        for cell in left_open:
            cell.calls_left_open += 1
        if any(cell.calls_left_open.bit_count() == 1 for cell in left_open):
            cells.search(left_open)
            left_open = [cell for cell in left_open if not cell.watch()]
        for cell in set(left_open).intersection(changed):
            cell.note_bytes()
        self._drop(list(self._given.intersection(cell.variable for cell in overwritten)))
        for cell in (*read, *overwritten):
            cell.is_blank, cell.is_uploaded = False, True
            self._zeros.discard(cell.variable)

    @charged("copying")
    def write(self, values: Mapping[Cell, np.ndarray]) -> None:
        self._given.update(cell.variable for cell in values)
        self.session._copy_to_variables({_name(cell): _real(x) for cell, x in values.items()})

    @charged("copying")
    def read(self, arrays: Mapping[Cell, Array]) -> None:
        if self._is_forked:
            raise refusal(
                "A forked process cannot fetch a tensor whose value is on the devices. Use the "
                "tensor before the fork, as `model.state_dict()` does, or use `num_workers=0`."
            )
        self.session._copy_from_variables({_name(cell): _real(x) for cell, x in arrays.items()})

    def evict(self, leaving: Sequence[Cell]) -> None:
        """Bring their values to the host, and take their Variables away."""
        with LOCK, internals.plain_tensors():
            cells.fetch([cell for cell in leaving if not _is_elsewhere(cell)])
            for cell in leaving:
                self._vacate(cell)
                if cell.storage is not None and not _is_elsewhere(cell):
                    cell.open()

    def move_out(self, leaving: Sequence[Cell]) -> None:
        """Like `evict`, but a large state goes to a temporary file until it is next used."""
        with LOCK, internals.plain_tensors():
            held = [x for x in leaving if x.is_stale and x.is_watched and not _is_elsewhere(x)]
            held = [cell for cell in held if not cell.layout.dtype.is_complex]
            if sum(cell.nbytes for cell in held) > spool.HEAP_BYTES and not self._is_forked:
                values = self.session._own_values(list(map(_name, held)))
                for cell in held:
                    if isinstance(value := values[_name(cell)], np.ndarray | FileArray):
                        cell.put(value)
            self.evict(leaving)

    def free_orphans(self) -> None:
        """Free the devices' memory of each Variable that holds nothing."""
        while self.orphans:
            if (cell := self.orphans.popleft()).variable is not None:
                self._vacate(cell)
        self._drop([x for spare in self._spare.values() for x in spare if x not in self._zeros])

    def revive(self, overwritten: Sequence[Variable]) -> None:
        """Of what went with a dead worker, a run needs only what it reads and the host lacks."""
        if lost := self.session._runner.variables.lost:
            gone = (
                cell
                for x, cell in self._cells.items()
                if x.op.name in lost and cell.storage is not None
            )
            self.write({cell: cell.array() for cell in gone if not cell.is_stale})
            self._drop([x for x in overwritten if x.op.name in lost])
            self._zeros.difference_update(overwritten)

    def _drop(self, variables: Sequence[Variable]) -> None:
        if variables and self.is_open:
            self.session._drop_variables([x.op.name for x in variables])
            self._zeros.update(variables)
            self._given.difference_update(variables)

    def _vacate(self, cell: Cell) -> None:
        variable = cell.variable
        assert variable is not None
        cell.move(None, None)
        del self._cells[variable]
        self._spare.setdefault(self._kinds[variable], []).append(variable)

    def _hand_back(self) -> None:
        """The Session is about to close. What a dead worker took keeps raising its error."""
        with LOCK:
            held = [cell for cell in self._cells.values() if cell.store is self]
            try:
                self.move_out(held)
            except DataflowError:
                for cell in held:
                    with suppress(DataflowError):
                        self.evict([cell])


@cache
def keep_values_at_exit() -> None:
    """A script's own exit handler may save its model, after Ray's has ended the workers.

    Call it after a run, so that it is registered later than Ray's, and so is called earlier.
    """

    def hand_back() -> None:
        for store in list(_STORES.values()):
            if store.is_open and not store._is_forked:
                store._hand_back()

    atexit.register(hand_back)


def _is_elsewhere(cell: Cell) -> bool:
    """Whether it has a value that needs neither its storage nor its Variable."""
    return cell.is_blank or cell.stored is not None


def _real(array: Array) -> Array:
    """No Variable is complex, so one for a complex tensor has a last axis for the two parts."""
    if array.dtype.kind != "c":
        return array
    if isinstance(array, FileArray):
        return dataclasses.replace(
            array, shape=(*array.shape, 2), dtype=np.finfo(array.dtype).dtype
        )
    return array[..., None].view(array.real.dtype)


def _name(cell: Cell) -> str:
    assert cell.variable is not None
    return cell.variable.op.name
