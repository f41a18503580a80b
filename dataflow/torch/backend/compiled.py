"""One of Dynamo's or AOTAutograd's graphs, as a function that runs on the devices."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from dataflow.core.origin import Phase
from dataflow.torch import internals
from dataflow.torch.backend import nodes
from dataflow.torch.backend.caches import Caches, growing_inputs
from dataflow.torch.backend.results import Results
from dataflow.torch.capture.recorder import Recorder
from dataflow.torch.functions import function
from dataflow.torch.state import cells, seals


class Compiled:
    """Dynamo passes weights as inputs, and one graph may serve several modules' weights."""

    def __init__(
        self, module: GraphModule, options: dict[str, Any], names: Mapping[int, str], name: str
    ) -> None:
        self.module, self.options, self.names, self.name = module, options, names, name
        self.placeholders = list(module.graph.find_nodes(op="placeholder"))
        # The positions of the inputs that are weights, once a call has shown them.
        self._weights: list[int] | None = None
        self._bound: dict[tuple[int, ...], _Bound] = {}
        self._last: tuple[int, ...] = ()
        self.results = Results(module.graph)

    def __call__(self, *inputs: Any) -> list[Any]:
        with cells.LOCK, torch.no_grad():
            if self._weights is None:
                self._weights = [at for at, given in enumerate(inputs) if _is_weight(given)]
            key = tuple([id(inputs[at]) for at in self._weights])
            bound = self._bound.get(key) or self._bind(inputs)
            return self.results(inputs, bound(inputs))

    def _bind(self, inputs: Sequence[Any]) -> _Bound:
        assert self._weights is not None
        pairs = zip(self._weights, self._last, strict=False)
        moved = [at for at, last in pairs if id(inputs[at]) != last]
        # With the same parameters, it is the same module, and it gives a buffer new tensors.
        if moved and not any(isinstance(inputs[at], torch.nn.Parameter) for at in moved):
            self._weights = [at for at in self._weights if at not in moved]
            self._bound.clear()
        key = self._last = tuple(id(inputs[at]) for at in self._weights)
        known = self._bound
        known[key] = _Bound(self, inputs, self._weights, lambda _: known.pop(key, None))
        return known[key]


class _Bound:
    """The graph with one set of weights, which are its function's state."""

    def __init__(
        self,
        compiled: Compiled,
        inputs: Sequence[Any],
        weights: Sequence[int],
        forget: Callable[[Any], Any],
    ) -> None:
        self._compiled, placeholders = compiled, compiled.placeholders
        self._weights = {placeholders[at]: weakref.ref(inputs[at], forget) for at in weights}
        others = [(at, node) for at, node in enumerate(placeholders) if node not in self._weights]
        tensors = [(at, node) for at, node in others if isinstance(inputs[at], torch.Tensor)]
        # Another function's state would take another class, and fail Dynamo's guards.
        shared = [inputs[at] for at, _ in tensors if cells.find(inputs[at])]
        seals.keep_classes([*(inputs[at] for at in weights), *shared], self)
        # A size that a tensor has is read from it, so that the trace knows the two are one.
        axes = {
            size.node.expr: (node, axis)
            for _, node in tensors
            for axis, size in enumerate(nodes.example(node).shape)
            if isinstance(size, torch.SymInt)
        }
        self._sizes = {
            node: axes[size.node.expr]
            for _, node in others
            if isinstance(size := nodes.example(node), torch.SymInt) and size.node.expr in axes
        }
        measured = {node for node, _ in axes.values()}
        self._fed = [
            (at, node)
            for at, node in others
            if node not in self._sizes and (node.users or node in measured)
        ]
        self._floats = {node for _, node in tensors if _is_wrapped_float(node)}
        growing = growing_inputs(compiled.results.fetched, dict(tensors))
        self._caches = Caches(growing, compiled.options) if growing else None
        self._beside_caches = [(at, node) for at, node in self._fed if at not in growing]
        self._function = function(self._named(self._trace), **compiled.options)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        if self._caches is not None:
            graph = partial(self._function, *self._feeds(inputs, self._beside_caches))
            if (outputs := self._caches.run(inputs, graph)) is not None:
                return outputs
        return self._function(*self._feeds(inputs, self._fed))

    def _feeds(self, inputs: Sequence[Any], fed: Sequence[tuple[int, Node]]) -> list[Any]:
        def feed(given: Any, node: Node) -> Any:
            if node in self._floats:
                return given.item()
            # A tensor that is fed has no part in the trace's own autograd.
            return given.detach() if getattr(given, "requires_grad", False) else given

        return [feed(inputs[at], node) for at, node in fed]

    def _named(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def named(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        named.__name__ = self._compiled.name
        return named

    def _trace(self, *feeds: Any, length: Any = None, layout: str = "") -> list[Any]:
        """With a `layout`, the inputs that grow are in the caches' buffers, and are not fed."""
        compiled, caches = self._compiled, self._caches if layout else None
        recorder = next(x for x in internals.dispatch_modes() if isinstance(x, Recorder))
        interpreter = Interpreter(compiled.module)
        values = interpreter.env
        fed = self._beside_caches if caches else self._fed
        values |= {node: given for (_, node), given in zip(fed, feeds, strict=True)}
        values |= caches.past(length.shape[1]) if caches else {}
        values |= {node: values[tensor].shape[axis] for node, (tensor, axis) in self._sizes.items()}
        for node, weight in self._weights.items():
            values[node] = weight()
            recorder.sources.paths[id(weight())] = compiled.names.get(id(weight()), node.name)
        new_rows = {}
        phase = Phase.BACKWARD if compiled.name == "backward" else Phase.FORWARD
        for node in compiled.module.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            recorder.sources.given = nodes.source(node, phase)
            if node.all_input_nodes and node.all_input_nodes[0] in self._floats:
                values[node] = values[node.all_input_nodes[0]]
            elif caches and (growing := caches.by_node.get(node)):
                new_rows[node] = values[growing.rows].clone()
                values[node] = caches.appended(growing, length.shape[1], new_rows[node])
            else:
                values[node] = interpreter.run_node(node)
        outputs = [None if node in new_rows else values[node] for node in compiled.results.fetched]
        return [*outputs, caches.packed(new_rows)] if caches else outputs


def _is_weight(given: Any) -> bool:
    return isinstance(given, torch.nn.Parameter) or internals.is_static_input(given)


def _is_wrapped_float(node: Node) -> bool:
    """With dynamic shapes, Dynamo passes a Python float in a tensor, and takes it out again."""
    wrapped = nodes.example(node)
    unwrapping = ("item", internals.ITEM)
    is_scalar = wrapped.dim() == 0 and wrapped.dtype is torch.float64
    return is_scalar and bool(node.users) and all(x.target in unwrapping for x in node.users)
