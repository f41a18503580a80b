"""Runs a trace for each call that it holds for."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from dataflow.torch import internals
from dataflow.torch.calls.binding import GRAD, Binding
from dataflow.torch.capture import nesting, optimisers
from dataflow.torch.capture.arguments import Arguments
from dataflow.torch.capture.decisions import OfBatch
from dataflow.torch.capture.optimisers import Setting
from dataflow.torch.capture.scalars import Drawn
from dataflow.torch.capture.trace import Reference, Trace
from dataflow.torch.refusals import refusal
from dataflow.torch.state import cells
from dataflow.torch.state.cells import Geometry
from dataflow.torch.types import array_of, tensor_of

PYTHON_VALUE = "a Python value"
_REMEMBERED_SHAPES = 4096


class Step:
    def __init__(self, trace: Trace, name: str) -> None:
        self.trace, self.binding = trace, Binding(trace, name)
        # For each call's shapes, the values of the symbolic sizes, or None if they do not fit.
        self._sizes: dict[Any, list[int] | None] = {}
        self._elements = _Elements(trace)
        self._values: list[Any] = []
        # Puts the tensors that await a backward pass into autograd's graph.
        self.tie: Callable[[Arguments, list[Any], dict[int, Any]], None] | None = None
        self._stored = [(at, x.index) for at, x in enumerate(trace.made) if x.index is not None]
        self._cleared = _Gradients([(x(), None, not had_one) for x, had_one in trace.has_gradient])
        self._assigned = _Gradients([(x(), y, True) for x, y in trace.assigned_gradients])

    def mismatch(self, call: Arguments, is_new: bool = False) -> str | None:
        """What keeps it from serving a call with its key. If nothing does, it is ready for it."""
        trace = self.trace
        if (sizes := self._sizes.get(call.shapes, ...)) is ...:
            if len(self._sizes) > _REMEMBERED_SHAPES:
                self._sizes.clear()
            sizes = self._sizes[call.shapes] = self._fitted(call)
        if sizes is None:
            return "the sizes of its arguments"
        for at, value in trace.fixed_numbers.items():
            if repr(call.numbers[at]) != repr(value):
                names = (x for x, leaf in call.names() if leaf in (("int", at), ("float", at)))
                return next(names, "a number")
        with internals.plain_tensors():
            if not (is_new or trace.record.holds()):
                return PYTHON_VALUE
            if not self._cleared.hold():
                return "which tensors have a `.grad`"
            for known, geometry in trace.geometries:
                if (tensor := known()) is None or Geometry.of(tensor) != geometry:
                    return "the shape of a tensor"
            if not self.binding.locate(call):
                return "the shape or memory of a tensor"
        try:
            self._elements.locate()
            self._values = [*sizes, *[self._input(x, call) for x in trace.inputs]]
            if trace.inputs_fit(*self._values):
                return None
        except (LookupError, TypeError, ArithmeticError, RuntimeError):
            pass
        return "a number that Python branches on"

    def conflicts(self, call: Arguments) -> set[int]:
        """The arguments that cannot be fed, since a write would have to reach other tensors."""
        trace, binding = self.trace, self.binding
        found = {x for x in trace.strided_arguments if not cells.is_whole(call.tensors[x])}
        for at in trace.feeds.values():
            cell = cells.find(call.tensors[at])
            if cell is not None and (
                cell in binding.written
                or (at in trace.written_arguments and cell in binding.cells)
                or cell in self._elements.cells
            ):
                found.add(at)
        if trace.written_arguments:
            addresses = list(map(cells.address_of, call.tensors))
            written = {addresses[at] for at in trace.written_arguments}
            shared = {x for x in written if addresses.count(x) > 1}
            found |= {at for at, x in enumerate(addresses) if x in shared}
            found |= {x for x in trace.written_arguments if not call.tensors[x].is_contiguous()}
        return found

    def plan(self, call: Arguments) -> Any:
        session, fetches, feeds, _ = self._request(call, 0)
        return session.plan(fetches, feeds)

    def run(self, call: Arguments, has_effects: bool = True) -> Any:
        trace = self.trace
        session, fetches, feeds, computed = self._request(call, call.seed if trace.draws else 0)
        try:
            if trace.argument_gradients and trace.read_gradients:
                self._require_gradients_in_time(call)
            outputs = self.binding.run(partial(session.run, fetches, feeds))
        except Exception:
            self.abandon()
            raise
        trace.created_state = []
        numbers = [computed[x] if on == "host" else outputs[x].item() for on, x in trace.numbers]
        self._elements.write(numbers)
        tensors = self._tensors(outputs)
        if self.tie:
            self.tie(call, tensors, outputs)
        leaves = {
            "tensor": tensors,
            "text": call.hidden,
            "number": numbers,
            "argument": call.sources,
            "container": call.containers,
        }
        self._set_gradients()
        if trace.written_arguments or trace.now_require_grad or trace.argument_gradients:
            self._write_arguments(call, outputs)
        for at, outline in trace.containers:
            nesting.refill(call.containers[at], outline, leaves)
        if has_effects:
            trace.record.replay([nesting.built(x, leaves) for x in trace.effects])
        return nesting.built(trace.result, leaves)

    def abandon(self) -> None:
        """A first call has failed, so an optimiser has no state after all."""
        optimisers.forget(self.trace.created_state)
        self.trace.created_state = []

    def _require_gradients_in_time(self, call: Arguments) -> None:
        """An argument's gradient goes on to what it came from only after the run."""
        for at in self.trace.argument_gradients:
            sources = map(id, internals.leaves_of(call.tensors[at]))
            if not self.trace.read_gradients.isdisjoint(sources):
                raise refusal(
                    "An argument was computed from weights whose gradients the function uses. "
                    "Compute it inside the function, or step those weights outside."
                )

    def _fitted(self, call: Arguments) -> list[int] | None:
        for wanted, shape in zip(self.trace.shapes, call.shapes, strict=True):
            if wanted and any(a not in (None, b) for a, b in zip(wanted, shape, strict=True)):
                return None
        sizes = [call.shapes[at][axis] for at, axis in self.trace.sizes]
        return sizes if self.trace.sizes_fit(*sizes) else None

    def _input(self, source: Any, call: Arguments) -> Any:
        if isinstance(source, Setting):
            return float(source.value())
        if isinstance(source, OfBatch):
            return source.of(call.tensors)
        if isinstance(source, torch.Generator):
            return call.seed_from(source)
        if isinstance(source, Drawn):
            return source.of(call.seed)
        return call.numbers[source] if isinstance(source, int) else self._elements.read(source)

    def _request(self, call: Arguments, seed: int) -> tuple[Any, Any, dict[Any, Any], Any]:
        trace, store, program = self.trace, self.binding.store, self.binding.program
        assert store is not None and program is not None
        computed = trace.computed(*self._values)
        arrays = [cells.array_of(call.tensors[at]) for at in trace.feeds.values()]
        arrays += map(np.array, computed, trace.fed_numbers.values())
        if trace.draws:
            arrays.append(np.array(seed, np.int64))
        feeds = dict(zip(program.feeds, arrays, strict=True))
        return store.session, program.fetches, feeds, computed[len(trace.fed_numbers) :]

    def _tensors(self, outputs: dict[int, Any]) -> list[Any]:
        tensors: list[Any] = []
        given: set[int] = set()
        for each in self.trace.tensors:
            if each.output is None:
                tensors.append(None)
                continue
            # Two outputs may be one array, and each result is the caller's own.
            array = outputs[each.output]
            array = np.array(array) if id(array) in given else np.asarray(array)
            given.add(id(outputs[each.output]))
            if each.is_array:
                tensors.append(array)
            else:
                tensor = tensor_of(array)
                tensors.append(tensor.requires_grad_() if each.requires_grad else tensor)
        for at, index in self._stored:
            tensors[index] = self.binding.made[at].tensor
        return tensors

    def _set_gradients(self) -> None:
        with internals.plain_tensors():
            if self.trace.made:
                self.binding.set_gradients()
            if not self._assigned.hold():
                for owner, gradient in self.trace.assigned_gradients:
                    owner().grad = gradient  # type: ignore[union-attr]

    def _write_arguments(self, call: Arguments, outputs: dict[int, Any]) -> None:
        trace = self.trace
        for at, output in trace.written_arguments.items():
            call.tensors[at].detach().copy_(tensor_of(np.asarray(outputs[output])))
        for at in trace.now_require_grad:
            call.tensors[at].requires_grad_()
        if trace.argument_gradients:
            gradients = (tensor_of(np.array(outputs[x])) for x in trace.argument_gradients.values())
            roots = [call.tensors[at] for at in trace.argument_gradients]
            torch.autograd.backward(roots, list(gradients), retain_graph=True)


class _Gradients:
    """For some tensors, whether each one's `.grad` is a given object."""

    def __init__(self, rows: list[Any]) -> None:
        """A row is a tensor, the object, and whether it should be that."""
        self._owners, self._objects, self._answers = ([x[at] for x in rows] for at in range(3))

    def hold(self) -> bool:
        return list(map(operator.is_, map(GRAD, self._owners), self._objects)) == self._answers


class _Elements:
    """The one-element tensors that stay on the host. NumPy reads and writes them far faster."""

    def __init__(self, trace: Trace) -> None:
        self._groups = [x for x in trace.inputs if isinstance(x, list)]
        self._written = trace.elements
        self._known = [x for group in self._groups for x in group]
        self._addresses: list[int] = []
        self._arrays: dict[int, list[np.ndarray]] = {}
        self._bytes: dict[int, list[memoryview]] = {}
        self._targets: list[tuple[np.ndarray, int]] = []
        self.cells: set[Any] = set()

    def locate(self) -> None:
        if not self._known:
            return
        addresses = list(map(torch.Tensor.data_ptr, map(operator.call, self._known)))
        if addresses != self._addresses:
            self._arrays = {id(group): list(map(_view, group)) for group in self._groups}
            self._bytes = {key: [_bytes_of(x) for x in each] for key, each in self._arrays.items()}
            self._targets = [(_view(known), index) for known, index in self._written]
            self.cells = {cells.find(known()) for known, _ in self._written}  # type: ignore[arg-type]
            self._addresses = addresses

    def read(self, group: list[Reference]) -> Any:
        """The value that they all have."""
        first = self._arrays[id(group)][0]
        if b"".join(self._bytes[id(group)]) != first.tobytes() * len(group):
            raise LookupError
        return first.item()

    def write(self, numbers: list[Any]) -> None:
        for array, index in self._targets:
            array[()] = numbers[index]


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _view(known: Reference) -> np.ndarray:
    tensor = known()
    if tensor is None or tensor.numel() != 1:
        raise LookupError
    return array_of(tensor)
