"""From what a traced call has left behind to a Trace."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from dataflow.torch import internals
from dataflow.torch.capture import nesting
from dataflow.torch.capture.arguments import Arguments
from dataflow.torch.capture.arrays import TracedArray
from dataflow.torch.capture.nesting import Leaf
from dataflow.torch.capture.numbers import compiled
from dataflow.torch.capture.real import Element, Lifted, RealTensors
from dataflow.torch.capture.recorder import Recorder
from dataflow.torch.capture.stand_ins import StandIns, is_stand_in
from dataflow.torch.capture.trace import UNNAMED, Fetched, Made, Place, State, Trace, reference
from dataflow.torch.capture.traced import Traced, Value, key_of
from dataflow.torch.state import cells
from dataflow.torch.state.cells import Geometry
from dataflow.torch.symbols import SYMBOLIC, fixed

aten = torch.ops.aten
_SMALL = 4096


class Finisher:
    def __init__(
        self,
        recorder: Recorder,
        real: RealTensors,
        call: Arguments,
        stand_ins: StandIns,
        optimisers: Sequence[Any],
    ) -> None:
        self._recorder, self._real, self._call, self._given = recorder, real, call, stand_ins
        self._trace = Trace(recorder.graph, kept=list(real.kept))
        self._outputs: dict[Any, int] = {}
        self._on_host: dict[Any, int] = {}
        self._leaves: dict[int, Any] = {}
        for kind, items in (("argument", stand_ins.tensors), ("argument", stand_ins.arrays)):
            self._leaves |= {id(x): Leaf(kind, at) for at, x in enumerate(items)}
        self._leaves |= {id(x): Leaf("container", at) for at, x in enumerate(stand_ins.containers)}
        self._leaves |= {id(x): Leaf("text", at) for at, x in enumerate(stand_ins.texts)}
        self._visiting: set[int] = set()
        self._names = dict(recorder.sources.paths)
        for optimiser in optimisers:
            for owner, state in optimiser.state.items():
                for key, value in state.items() if isinstance(state, dict) else ():
                    self._names[id(value)] = f"{self._name(owner)}/{key}"
        self._owners = {id(x.before): x.owner for x in real.gradients.values()}
        self._names |= {key: f"{self._name(x)}/grad" for key, x in self._owners.items()}

    def trace(self, result: Any, effects: Sequence[Any]) -> Trace:
        trace = self._trace
        trace.effects = [self._effect(x) for x in effects]
        trace.result = self._outline(result, 0)
        self._arguments()
        self._gradients()
        updates = self._updates()
        self._earlier_values([each for each, output in updates if output is not None])
        self._host_scalars()
        self._checks()
        trace.graph.output(list(self._outputs))
        self._inputs(updates)
        return trace

    def guard_geometries(self, tensors: Iterable[torch.Tensor]) -> None:
        """Python may have read the shape of a tensor that no operator took."""
        with internals.plain_tensors():
            for tensor in tensors:
                is_known = self._real.is_lifted(tensor) or id(tensor) in self._real.movable
                if not is_known and internals.has_memory(tensor):
                    self._trace.geometries.append((reference(tensor), Geometry.of(tensor)))

    def _name(self, tensor: torch.Tensor) -> str:
        return self._names.get(id(tensor), UNNAMED)

    def _output(self, item: Any) -> int:
        recorder = self._recorder
        node = item if isinstance(item, Node) else recorder.read(item)
        return self._outputs.setdefault(node, len(self._outputs))

    def _outline(self, item: Any, depth: int) -> Any:
        if id(item) in self._leaves:
            return self._leaves[id(item)]
        if isinstance(item, SYMBOLIC):
            value = fixed(item)
            return Leaf("number", self._number(item)) if value is None else nesting.plain(value)
        if type(item) is TracedArray or isinstance(item, torch.Tensor):
            return self._tensor(item)
        if isinstance(item, Iterator):
            self._recorder.refuse("It returns an iterator, which would run later. Return a list.")
        if nesting.is_container(item):
            return nesting.outlined(item, self._outline, depth)
        if nesting.has_attributes(item) and _holds_traced(item, set()):
            if id(item) in self._visiting:
                self._recorder.refuse(f"It returns a {type(item).__name__} that refers to itself.")
            self._visiting.add(id(item))
            outline = nesting.outlined(item, self._outline, depth)
            self._visiting.remove(id(item))
            return outline
        return nesting.plain(item)

    def _tensor(self, item: Any) -> Leaf:
        is_array = type(item) is TracedArray
        tensor = item.tensor if is_array else item
        output = self._output(self._recorder.value_of(tensor))
        return self._listed(item, Fetched(output, is_array, self._awaits_backward(tensor)))

    def _awaits_backward(self, tensor: torch.Tensor) -> bool:
        if not isinstance(tensor, Traced) or tensor.is_leaf:
            return False
        spent = self._recorder.sources.spent
        awaits = not spent or spent.isdisjoint(internals.backward_steps_of(tensor))
        self._trace.awaits_backward |= awaits
        return awaits

    def _listed(self, item: Any, fetched: Fetched) -> Leaf:
        self._trace.tensors.append(fetched)
        # The trace holds none of these, but the result or the effect that did is alive.
        self._leaves[id(item)] = Leaf("tensor", len(self._trace.tensors) - 1)
        return self._leaves[id(item)]

    def _effect(self, item: Any) -> Any:
        """A value that the function has stored in a Python object."""
        if id(item) in self._leaves or not isinstance(item, Traced):
            return self._outline(item, 0)
        if isinstance(item, torch.nn.Parameter):
            self._recorder.refuse("It makes a parameter. Call the model once outside it first.")
        geometry, output = _geometry(item.value), self._output(item.value)
        call = self._call
        returning = {(x.dtype, tuple(x.shape)) for x in call.tensors[call.own_tensors :]}
        is_trained = item.requires_grad and item.is_leaf
        if geometry and geometry[:2] in returning and item.numel() > 1 and not is_trained:
            # It takes the place of an input, as in `self.average = 0.9 * self.average + x`.
            self._trace.made.append(Made(UNNAMED, geometry, output, index=len(self._trace.tensors)))
            return self._listed(item, Fetched(None))
        return self._listed(item, Fetched(output, False, self._awaits_backward(item), is_trained))

    def _number(self, number: Any) -> int:
        numbers = self._recorder.numbers
        if not isinstance(number, SYMBOLIC) or numbers.is_known(number):
            entry = "host", self._on_host.setdefault(key_of(number), len(self._on_host))
        else:
            entry = "run", self._output(numbers.node(number))
        return self._trace.numbers.setdefault(entry, len(self._trace.numbers))

    def _arguments(self) -> None:
        trace, given = self._trace, self._given
        trace.feeds, trace.strided_arguments = given.feeds, given.strided()
        fed = {node: self._call.tensors[at] for node, at in trace.feeds.items()}
        if (largest := max(fed.values(), key=torch.numel, default=None)) is not None:
            trace.batched = {node for node, x in fed.items() if x.shape[:1] == largest.shape[:1]}
        for at, (container, before) in enumerate(
            zip(given.containers, given.first_contents, strict=True)
        ):
            *names, items = nesting.contents(container)
            if names != list(before[:2]) or list(map(id, items)) != list(map(id, before[2])):
                trace.containers.append((at, nesting.outlined(container, self._outline, 0)))
        for at, value in given.values.items():
            tensor = given.tensors[at]
            if tensor.value.meta is not value.meta:
                self._recorder.refuse("It changes the shape of an argument in place. Use a view.")
            if value.memory.writes or tensor.value is not value:
                trace.written_arguments[at] = self._output(tensor.value)
            if tensor.is_leaf and tensor.requires_grad:
                if not self._call.tensors[at].requires_grad:
                    trace.now_require_grad.append(at)
                if tensor.grad is not None:
                    trace.argument_gradients[at] = self._output(
                        self._recorder.value_of(tensor.grad)
                    )

    def _gradients(self) -> None:
        trace, real = self._trace, self._real
        roots = {id(x.root) for x in real.lifted.values()}
        for each in list(real.gradients.values()):
            owner, before = each.owner, each.before
            if not owner.is_leaf:
                continue
            after, matters = owner.grad, real.gradient(owner).matters
            # A call reads their gradients without asking whether they are alive.
            trace.kept += [owner] * (matters is not None)
            trace.read_gradients.update([id(owner)] * each.is_read)
            if matters:
                trace.has_gradient.append((reference(owner), before is not None))
            if matters is None or (matters and after is before):
                continue
            if after is None or not (isinstance(after, Traced) or id(after) in self._owners):
                trace.assigned_gradients.append((reference(owner), after))
                continue
            value = self._recorder.value_of(after)
            if isinstance(after, Traced) and id(value.root) in roots and value.memory.writes:
                self._recorder.refuse("It makes `.grad` a view of other state. Do that outside it.")
            geometry = _geometry(value)
            assert geometry is not None
            name = f"{self._name(owner)}/grad"
            trace.made.append(Made(name, geometry, self._output(value), reference(owner)))

    def _updates(self) -> list[tuple[Lifted, int | None]]:
        scalars, lifted = self._recorder.scalars, list(self._real.lifted.values())
        roots = {id(x.root): x for x in lifted}
        updates: list[tuple[Lifted, int | None]] = []
        for each in lifted:
            new = each.replacement or each.root
            other = roots.get(id(new.root), each)
            if other is not each and other.replacement is None:
                self._recorder.refuse(
                    "It leaves two tensors on one memory through `.data`. Assign a clone."
                )
            node = self._recorder.read(new)
            if each.placeholder not in scalars.hosted:
                updates.append((each, None if node is each.placeholder else self._output(node)))
            elif node is not each.placeholder:
                index = self._number(scalars.item(new))
                self._trace.elements.append((reference(each.tensors[0]), index))
        return updates

    def _earlier_values(self, written: list[Lifted]) -> None:
        trace = self._trace
        if trace.made or trace.elements or trace.written_arguments or trace.argument_gradients:
            return
        if trace.awaits_backward and all(map(self._real.is_buffer, written)):
            trace.overwritten = [
                (reference(each.tensors[0]), self._output(each.placeholder)) for each in written
            ]

    def _host_scalars(self) -> None:
        """Where an operator takes a tensor that stays on the host, it takes that number."""
        recorder, graph = self._recorder, self._trace.graph
        for node, number in recorder.scalars.hosted.items():
            example = node.meta["val"]
            operand = recorder.numbers.node(number)
            if isinstance(operand, Node) and operand is not (first := next(iter(graph.nodes))):
                first.prepend(operand)
            with graph.inserting_after(node):
                shape, options = list(example.shape), {"dtype": example.dtype}
                filled = graph.call_function(aten.full.default, (shape, operand), options)
            filled.meta["val"] = example
            node.replace_all_uses_with(filled)
            if node in self._outputs:
                self._outputs = {filled if x is node else x: at for x, at in self._outputs.items()}

    def _checks(self) -> None:
        """`torch._check` of a value that only the run can tell raises its error there."""
        recorder = self._recorder
        for condition in internals.deferred_checks(recorder.numbers.environment):
            if recorder.scalars.has_elements(condition):
                recorder.scalars.require(condition, "A check of a value failed.")

    def _inputs(self, updates: list[tuple[Lifted, int | None]]) -> None:
        trace, graph, numbers = self._trace, self._trace.graph, self._recorder.numbers
        for node in reversed(list(graph.nodes)):
            if not (node.users or node in trace.feeds or node.op == "output" or _is_check(node)):
                graph.erase_node(node)
        live = set(graph.nodes)
        for each, output in updates:
            first = each.tensors[0]
            is_over_array = any(x is first for x in self._real.kept)
            if (
                is_over_array
                and output is None
                and each.cell.is_all_of(first)
                and first.nbytes <= _SMALL
            ):
                # The guards cover the array's contents, and as state it would need a search.
                self._real.constants[each.placeholder] = first.clone()
                continue
            places = list(map(self._place, each.tensors))
            placeholder = each.placeholder if each.placeholder in live else None
            if placeholder is None and output is None:
                trace.geometries += [(x.tensor, x.geometry) for x in places if x.tensor]
                if all(x.argument is None for x in places):
                    continue
            name, is_replaced = self._name(each.tensors[0]), each.replacement is not None
            trace.state.append(
                State(name, each.cell.layout, places, placeholder, output, is_replaced)
            )
        with internals.no_modes():
            constants = self._real.constants.items()
            trace.constants = {x: cells.array_of(y) for x, y in constants if x in live}
        trace.draws = any("draw" in x.meta and x.kwargs.get("generator") is None for x in live)
        self._numbers({node: x for node, x in numbers.fed.items() if node in live})

    def _place(self, tensor: torch.Tensor) -> Place:
        geometry, leaf = Geometry.of(tensor), self._leaves.get(id(tensor))
        if leaf is not None and leaf.kind == "argument":
            return Place(geometry, argument=leaf.at)
        if id(tensor) in self._owners:
            return Place(geometry, owner=reference(self._owners[id(tensor)]))
        return Place(geometry, reference(tensor))

    def _numbers(self, fed: dict[Node, Any]) -> None:
        trace, numbers, call = self._trace, self._recorder.numbers, self._call
        tensors = (x.meta["val"] for x in trace.graph.nodes if x.op != "output")
        is_wide = any(
            getattr(x, "dtype", None) in (torch.float64, torch.complex128) for x in tensors
        )
        floats = np.float64 if is_wide or numbers.has_elements else np.float32
        types = {torch.SymFloat: floats, torch.SymInt: np.int64, torch.SymBool: np.bool_}
        trace.fed_numbers = {x: np.dtype(types[type(x.meta["val"])]) for x in fed}
        trace.sizes = [(trace.feeds[node], axis) for node, axis in numbers.sizes.values()]
        free = set(trace.sizes)
        trace.shapes = [
            None if is_state else tuple(None if (at, i) in free else x for i, x in enumerate(shape))
            for at, (shape, is_state) in enumerate(zip(call.shapes, call.is_state, strict=True))
        ]
        given = enumerate(self._given.numbers)
        trace.fixed_numbers = {at: x for at, x in given if not isinstance(x, SYMBOLIC)}
        trace.inputs = [
            list(map(reference, x.tensors)) if isinstance(x, Element) else x
            for x in (*numbers.known.values(), *numbers.decided.values())
        ]
        sizes, conditions = list(numbers.sizes), numbers.conditions()
        of_sizes = [x for x in conditions if x.free_symbols <= numbers.sizes.keys()]
        symbols = [*sizes, *numbers.known, *numbers.decided]
        trace.sizes_fit = compiled(sizes, of_sizes, " and ")
        trace.inputs_fit = compiled(symbols, [x for x in conditions if x not in of_sizes], " and ")
        trace.computed = compiled(symbols, [*fed.values(), *self._on_host])


def _is_check(node: Node) -> bool:
    """An operator with no result can only raise an error."""
    schema = getattr(node.target, "_schema", None)
    return schema is not None and not schema.returns


def _geometry(value: Value) -> Geometry | None:
    """For a tensor of its own with this value. None if its shape varies."""
    meta = value.meta
    shape, strides = (tuple(map(fixed, each)) for each in (meta.shape, meta.strides))
    if None in shape:
        return None
    geometry = Geometry(meta.dtype, shape, strides)
    if None not in strides and geometry.is_dense:
        return geometry
    return Geometry.of(torch.empty(shape, dtype=meta.dtype, device="meta"))


def _holds_traced(item: Any, seen: set[int]) -> bool:
    if is_stand_in(item):
        return True
    if id(item) in seen or isinstance(item, torch.Tensor):
        return False
    seen.add(id(item))
    if nesting.is_container(item) or nesting.has_attributes(item):
        return any(_holds_traced(x, seen) for x in nesting.contents(item)[2])
    return False
