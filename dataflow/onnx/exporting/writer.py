"""ONNX nodes as they are written. A rule emits freely: only what an output needs is kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from dataflow.core.shapes import Shape, Size
from dataflow.dtypes import kind_of
from dataflow.errors import BadValueError

OPSET = 21
_PREDICATES = {"Equal", "Less", "LessOrEqual", "IsNaN", "IsInf"}


class UnexportableError(Exception):
    """A rule cannot express this use of its primitive. It holds the reason."""


def _operator(kind: str, swap: bool = False) -> Any:
    return lambda a, b: a.writer(kind, *((b, a) if swap else (a, b)))


@dataclass(frozen=True, eq=False)
class Value:
    writer: Writer = field(repr=False)
    name: str
    dtype: np.dtype
    # As far as it is known. Only the values of the graph's own tensors have one.
    shape: Shape = None
    array: np.ndarray | None = field(default=None, repr=False)  # of an initialiser
    is_weight: bool = False

    __add__, __radd__ = _operator("Add"), _operator("Add", swap=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swap=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swap=True)
    __truediv__, __mod__ = _operator("Div"), _operator("Mod")
    __lt__, __gt__ = _operator("Less"), _operator("Less", swap=True)
    __le__, __ge__ = _operator("LessOrEqual"), _operator("LessOrEqual", swap=True)
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")

    def __invert__(self) -> Value:
        return self.writer("Not", self)

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise BadValueError("The rank of an operand is unknown. State it with df.ensure_shape.")
        return len(self.shape)

    @property
    def sizes(self) -> list[Size]:
        """Each size: an int where it is known, and otherwise a scalar."""
        w, axes = self.writer, range(self.rank)
        shape = w("Shape", self, dtype=np.int64)
        return [
            w("Gather", shape, axis) if size is None else size
            for axis, size in zip(axes, self.shape, strict=True)
        ]

    def equals(self, other: Any) -> Value:
        return self.writer("Equal", self, other)

    def cast(self, dtype: Any) -> Value:
        if self.dtype == dtype:
            return self
        cast = self.writer("Cast", self, dtype=dtype, to=element_type(dtype))
        return Value(self.writer, cast.name, cast.dtype, self.shape)

    def reshaped(self, sizes: Sequence[Size] | Value) -> Value:
        shape = sizes if isinstance(sizes, Value) else self.writer.vector(sizes)
        return self.writer("Reshape", self, shape, allowzero=1)

    def expanded(self, sizes: Sequence[Size]) -> Value:
        return self.writer("Expand", self, self.writer.vector(sizes))

    def unsqueezed(self, *axes: int) -> Value:
        return self.writer("Unsqueeze", self, self.writer.vector(axes))

    def transposed(self, *order: int) -> Value:
        if order == tuple(range(len(order))):
            return self
        if self.array is not None:
            return self.writer.initialiser(self.array.transpose(order), self.name, self.is_weight)
        # Between two convolutions, the channels would otherwise go last and then first again.
        if earlier := self.writer.transposes.get(self.name):
            source, first = earlier
            return source.transposed(*(first[axis] for axis in order))
        result = self.writer("Transpose", self, perm=order)
        self.writer.transposes[result.name] = self, order
        return result


@dataclass(frozen=True)
class _Entry:
    node: onnx.NodeProto | None  # None for an op that cannot be exported
    outputs: tuple[str, ...]
    reads: frozenset[str]


@dataclass(frozen=True)
class Subgraph:
    proto: onnx.GraphProto
    reads: frozenset[str]  # all the names that it uses, those from outside among them


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Writer:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.stem = ""  # new names begin with it
        self.initialisers: dict[str, np.ndarray] = {}
        # For each value that cannot be computed, why not.
        self.problems: dict[str, str] = {}
        # For each result of a Transpose, its operand and its order.
        self.transposes: dict[str, tuple[Value, tuple[int, ...]]] = {}
        self._names, self._uses = set(reserved), Counter[str]()
        self._blocks: list[list[_Entry]] = [[]]
        self._small: dict[tuple[Any, ...], Value] = {}

    def __call__(self, kind: str, *operands: Any, dtype: Any = None, **attributes: Any) -> Value:
        """Add a node. Plain numbers, and by default the result, have the first value's type."""
        like = next(x.dtype for x in operands if isinstance(x, Value))
        dtype = dtype or (bool if kind in _PREDICATES else like)
        inputs = [x if x is None else self.value(x, like) for x in operands]
        return self.node(kind, inputs, [dtype], **attributes)[0]

    def node(
        self, kind: str, inputs: Sequence[Value | None], dtypes: Sequence[Any], **attributes: Any
    ) -> list[Value]:
        results = [self.fresh(dtype) for dtype in dtypes]
        self._add(kind, inputs, tuple(x.name for x in results), attributes)
        return results

    def named(self, value: Value, name: str) -> Value:
        """The value, under a name that was reserved."""
        self._add("Identity", [value], (name,), {})
        return Value(self, name, value.dtype)

    def fresh(self, dtype: Any, stem: str | None = None) -> Value:
        name = stem = stem or self.stem
        while name in self._names:
            self._uses[stem] += 1
            name = f"{stem}:{self._uses[stem]}"
        self._names.add(name)
        return Value(self, name, np.dtype(dtype))

    def impossible(self, reason: str, dtype: Any, operands: Iterable[Value]) -> Value:
        """A value that fails the export if an output needs it."""
        result = self.fresh(dtype)
        self.problems[result.name] = reason
        self._blocks[-1].append(_Entry(None, (result.name,), frozenset(x.name for x in operands)))
        return result

    def initialiser(self, array: np.ndarray, stem: str, is_weight: bool = False) -> Value:
        name = self.fresh(array.dtype, stem).name
        self.initialisers[name] = array
        return Value(self, name, array.dtype, array.shape, array, is_weight)

    def value(self, x: Any, dtype: Any = np.int64) -> Value:
        if isinstance(x, Value):
            return x
        array = np.asarray(x, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._small:
            self._small[key] = self.initialiser(array, "constant")
        return self._small[key]

    def vector(self, sizes: Sequence[Size]) -> Value:
        if not any(isinstance(size, Value) for size in sizes):
            return self.value(list(sizes))
        parts = [x.unsqueezed(0) if isinstance(x, Value) else self.value([x]) for x in sizes]
        return self("Concat", *parts, axis=0)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        dtype = a.dtype if isinstance(a, Value) else b.dtype
        a, b = (self.value(x, dtype).cast(working_type(dtype, moves=True)) for x in (a, b))
        return self("Where", condition, a, b, dtype=a.dtype).cast(dtype)

    def larger(self, a: Size, b: Size) -> Size:
        is_known = not (isinstance(a, Value) or isinstance(b, Value))
        return max(a, b) if is_known else self("Max", a, b)

    def smaller(self, a: Size, b: Size) -> Size:
        is_known = not (isinstance(a, Value) or isinstance(b, Value))
        return min(a, b) if is_known else self("Min", a, b)

    def range(self, count: Size) -> Value:
        return self("Range", 0, self.value(count), 1)

    def open(self) -> None:
        """Begin a subgraph."""
        self._blocks.append([])

    def close(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Subgraph:
        """End the innermost graph. Its outputs must be made inside it."""
        live, kept = {x.name for x in outputs}, []
        for entry in reversed(self._blocks.pop()):
            if not live.isdisjoint(entry.outputs):
                live |= entry.reads
                kept += [entry.node] if entry.node else []
        taken, given = (
            [helper.make_tensor_value_info(x.name, element_type(x.dtype), x.shape) for x in values]
            for values in (inputs, outputs)
        )
        return Subgraph(helper.make_graph(kept[::-1], self.stem, taken, given), frozenset(live))

    def close_with(self, inputs: Sequence[Value], results: Sequence[Value]) -> Subgraph:
        return self.close(inputs, [self("Identity", x) for x in results])

    def _add(
        self,
        kind: str,
        inputs: Sequence[Value | None],
        outputs: tuple[str, ...],
        attributes: dict[str, Any],
    ) -> None:
        names = [x.name if x else "" for x in inputs]
        inner = {key: x for key, x in attributes.items() if isinstance(x, Subgraph)}
        protos = attributes | {key: x.proto for key, x in inner.items()}
        node = helper.make_node(kind, names, outputs, outputs[0], **protos)
        reads = frozenset(names).union(*(x.reads for x in inner.values()))
        self._blocks[-1].append(_Entry(node, outputs, reads))


def working_type(dtype: Any, moves: bool = False) -> np.dtype:
    """The type to compute in. Runtimes have most operators for only four types.

    Casting back wraps or rounds as the op would. uint64 fits int64 only if it merely `moves`.
    """
    dtype = np.dtype(dtype)
    if kind_of(dtype) == "f" and dtype.itemsize == 2:
        return np.dtype(np.float32)
    if dtype.kind == "f" or dtype.kind == "O" or (dtype == np.uint64 and not moves):
        return dtype
    return np.dtype(np.int64 if dtype.itemsize > 4 or dtype == np.uint32 else np.int32)
