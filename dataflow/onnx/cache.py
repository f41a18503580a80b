"""Keeps a decoder's past keys and values in variables, in place of its inputs and outputs.

    past = held[..., :length, :]       concat(past, new) = scatter(held, new)[..., :length + n, :]

So where the model appends to its past, the run writes only the new positions, and attention reads
them where they lie. Any other output is stored whole, as is state of a fixed size.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import onnx

from dataflow import dtypes
from dataflow.core.graph import GraphKeys, get_default_graph
from dataflow.core.shapes import Size, TensorType
from dataflow.core.tensor import Operation, Tensor
from dataflow.core.variables import Variable
from dataflow.errors import BadTypeError, BadValueError, UnknownNameError
from dataflow.onnx import types
from dataflow.onnx.context import Conversion, Scope, op_name
from dataflow.onnx.registry import Converter
from dataflow.ops.control import group, identity
from dataflow.ops.creation import zeros
from dataflow.ops.indexing.positions import as_position, counted
from dataflow.ops.sizes import larger, smaller
from dataflow.primitives.indexing import Scatter
from dataflow.primitives.movement import Slice, sizes_of, spans_along
from dataflow.primitives.shaping import provided_equal

_PAST = re.compile(r"past(?:_key_values)?(.*)")
_PRESENT = re.compile(r"present(?:_key_values)?(.*)")


class Cache:
    """A decoder's key-value cache, which stays on the devices. Pass it to `load` as `cache`.

    It has room for `capacity` positions of `batch` sequences. `pairs` maps each input that takes
    the past to the output that gives the present; by default, `past...` goes with `present...`.

    Once a model is loaded, `length` is the variable that counts the positions held, `variables`
    maps the inputs' names to theirs, and running `reset` empties it. Models may share one.
    """

    length: Variable
    reset: Operation

    def __init__(
        self, capacity: int, *, batch: int = 1, pairs: Mapping[str, str] | None = None
    ) -> None:
        for name, value in (("capacity", capacity), ("batch", batch)):
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise BadTypeError(f"`{name}` is a whole number, not {value!r:.80}.")
            if value < 1:
                raise BadValueError(f"`{name}` is at least 1, not {value}.")
        if not isinstance(pairs, Mapping | None):
            raise BadTypeError(
                f"`pairs` is a dict from inputs' names to outputs', not {pairs!r:.80}."
            )
        self.capacity, self.batch, self._pairs = int(capacity), int(batch), pairs
        self.variables: dict[str, Variable] = {}

    def _make_variables(self, parts: Mapping[str, _Part]) -> None:
        if self.variables:
            get_default_graph()._operation(self.length)
            if {x: y._type for x, y in self.variables.items()} != {
                x: y.type for x, y in parts.items()
            }:
                raise BadValueError(
                    "This cache serves a model whose past has other names or shapes. Make another."
                )
            return
        local: dict[str, Any] = {"trainable": False, "collections": [GraphKeys.LOCAL_VARIABLES]}
        with get_default_graph().name_scope("cache"):
            self.length = Variable(0, dtype=dtypes.int64, name="length", **local)
            for name, part in parts.items():
                blank = zeros(part.type.shape, part.type.dtype)
                self.variables[name] = Variable(blank, name=op_name(name), **local)
            fixed = (self.variables[name] for name, x in parts.items() if x.axis is None)
            emptied = [x.assign(x.initial_value) for x in (self.length, *fixed)]
            self.reset = group(emptied, name="reset")


@dataclass(frozen=True)
class _Part:
    """One tensor of the cache: its output's name, its type when full, and the axis that grows."""

    present: str
    type: TensorType
    axis: int | None


class Caching(Conversion):
    def __init__(self, model: onnx.ModelProto, cache: Cache, **options: Any) -> None:
        super().__init__(model, **options)
        self._cache, self._parts = cache, _parts(model.graph, cache)
        # Each tensor that is the start of a part: the part's name, its whole, and the length.
        self._starts: dict[Tensor, tuple[str, Tensor, Size]] = {}

    def run(
        self, given: Mapping[str, Tensor] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        cache, parts = self._cache, self._parts
        if fed := [name for name in given or () if name in parts]:
            raise BadValueError(f"The input {fed[0]!r} is in the cache, so it cannot be given too.")
        cache._make_variables(parts)
        with self._graph.name_scope("cache"):
            length, negative = cache.length, "The cache's `length` has been set to {}, below {}."
            checked = provided_equal(length, length, larger(length, 0), negative)
        pasts = {name: self._start(name, x, length) for name, x in cache.variables.items()}
        inputs, outputs = super().run({**(given or {}), **pasts})
        presents = {name: outputs[part.present] for name, part in parts.items()}
        with self._graph.name_scope("cache"):
            updates = [checked, *self._updates(presents)]
        for part in parts.values():
            outputs.pop(part.present, None)
        with self._graph.control_dependencies(updates):
            outputs = {x: identity(y, name=f"{op_name(x)}_cached") for x, y in outputs.items()}
        return {name: x for name, x in inputs.items() if name not in parts}, outputs

    def _built(
        self,
        node: onnx.NodeProto,
        scope: Scope,
        converter: Converter,
        inputs: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        built = super()._built(node, scope, converter, inputs, keywords)
        if node.op_type != "Concat" or inputs[0] not in self._starts or self._graph._scope.body:
            return built
        name, whole, length = self._starts[inputs[0]]
        if built.op._primitive.axis != self._parts[name].axis:
            return built
        for new in inputs[1:]:
            whole, length = self._put(name, whole, length, new)
        return self._start(name, whole, length)

    def _start(self, name: str, whole: Tensor, length: Size) -> Tensor:
        if (axis := self._parts[name].axis) is None:
            return whole
        start = Slice(spans_along(whole._type.rank, axis, 0, length), clamps=False)(whole)
        self._starts[start] = name, whole, length
        return start

    def _put(self, name: str, whole: Tensor, start: Size, new: Tensor) -> tuple[Tensor, Size]:
        """The part with `new` from `start` on, and its length then."""
        axis, cache = self._parts[name].axis, self._cache
        assert axis is not None
        sizes = sizes_of(new)
        end = start + sizes[axis]
        full = "The cache has room for {} positions, and this run needs {}. Run its `reset`, or "
        new = provided_equal(new, smaller(end, cache.capacity), end, full + "make a larger one.")
        if self._parts[name].type.shape[0] == cache.batch and axis:
            other = "The cache's `batch` is {}, but this run has {} sequences."
            new = provided_equal(new, cache.batch, sizes[0], other)
        return Scatter(axis=axis)(whole, new, counted(sizes[axis], start)), end

    def _updates(self, presents: Mapping[str, Tensor]) -> list[Tensor]:
        cache, updates = self._cache, []
        total: Size | None = None
        for name, present in presents.items():
            variable, whole = cache.variables[name], present
            if self._parts[name].axis is not None:
                source, whole, length = self._starts.get(present, ("", present, 0))
                if source != name:
                    whole, length = self._put(name, variable, 0, present)
                total = length if total is None else total
                unlike = (
                    f"The cache has one length, but {name!r} would have {{}}, and another {{}}."
                )
                whole = provided_equal(whole, length, total, unlike)
            updates.append(variable.assign(whole))
        return updates if total is None else [*updates, cache.length.assign(as_position(total))]


def _parts(graph: onnx.GraphProto, cache: Cache) -> dict[str, _Part]:
    inputs, outputs = {x.name: x for x in graph.input}, [x.name for x in graph.output]
    pairs = _paired(inputs, outputs) if cache._pairs is None else cache._pairs
    if not pairs:
        raise BadValueError(
            f"No input `past...` has an output `present...`. Give the cache `pairs` from among "
            f"{list(inputs)} and {outputs}."
        )
    for past, present in pairs.items():
        for kind, name, known in (("input", past, list(inputs)), ("output", present, outputs)):
            if name not in known:
                raise UnknownNameError(f"The model has no {kind} named {name!r}. It has {known}.")
    others = (x.type.tensor_type.shape.dim for name, x in inputs.items() if name not in pairs)
    batches = {sizes[0].dim_param for sizes in others if sizes} - {""}
    return {past: _part(inputs[past], present, batches, cache) for past, present in pairs.items()}


def _paired(inputs: Mapping[str, object], outputs: Sequence[str]) -> dict[str, str]:
    presents = {found[1]: name for name in outputs if (found := _PRESENT.fullmatch(name))}
    pasts = ((name, found[1]) for name in inputs if (found := _PAST.fullmatch(name)))
    return {name: presents[ending] for name, ending in pasts if ending in presents}


def _part(past: onnx.ValueInfoProto, present: str, batches: set[str], cache: Cache) -> _Part:
    """The batch has the name of another input's first size, or else is the first of two."""
    try:
        type = types.type_of(past.type)
    except types.UnsupportedError as error:
        raise BadTypeError(
            f"The input {past.name!r} has {error}, so no cache can hold it."
        ) from None
    sizes = past.type.tensor_type.shape.dim
    free = [axis for axis, size in enumerate(type.shape or ()) if size is None]
    named = [axis for axis in free if sizes[axis].dim_param in batches]
    batch = named or (free[:1] if len(free) > 1 else [x for x in free if not x])
    growing = [axis for axis in free if axis not in batch]
    if type.shape is None or len(growing) > 1:
        raise BadValueError(
            f"The input {past.name!r} is {type}. In a cache, only the batch and one more size vary."
        )
    shape = [
        cache.batch if axis in batch else cache.capacity if size is None else size
        for axis, size in enumerate(type.shape)
    ]
    return _Part(present, type.with_shape(shape), next(iter(growing), None))
