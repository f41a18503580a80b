"""The contract that every primitive keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Shape, Size, TensorType
from dataflow.core.tensor import Operation, Tensor
from dataflow.dtypes import DType
from dataflow.errors import BadTypeError

if TYPE_CHECKING:
    from dataflow.ir.nodes import Computation, Node
    from dataflow.primitives.batching import Batch, Operand

_KIND_NAMES = {"b": "bool", "i": "signed integers", "u": "unsigned integers", "f": "floats"}
_KIND_NAMES |= {"c": "complex numbers", "O": "strings"}


class Emit(Protocol):
    """Adds a node to the computation being built."""

    def __call__(self, primitive: Primitive, *inputs: Node) -> Node: ...

    def constant(self, value: np.ndarray) -> Node: ...

    def scalar_of(self, size: Size) -> Node:
        """An int64 scalar with that value."""


@dataclass(frozen=True)
class Sharding:
    """One way to compute a primitive in pieces.

    `operands` gives the axis along which each operand is cut, or None where every piece needs all
    of it. All those axes are cut at the same fractions of their lengths. `result` is the axis
    along which the pieces' results join, or the elementwise primitive that combines them.
    """

    operands: tuple[int | None, ...]
    result: int | Primitive


class Primitive:
    """An operation. Subclasses are frozen dataclasses of its attributes.

    `infer`, `gradient` and `vmap` see the graph as it is built, so sizes may be unknown there.
    The other rules see only lowered nodes. Passes ask for the traits below, and never for a name.
    """

    # It matters though nothing reads its result: a fetch, a write or a check.
    effect: ClassVar[bool] = False
    # It runs in the worker's Python process, through `evaluate`, and may raise.
    host_only: ClassVar[bool] = False
    # The driver computes it, through `evaluate`, and only then is its result's shape known.
    in_driver: ClassVar[bool] = False
    # It only selects and rearranges elements, so it commutes with adding up partial results.
    moves_only: ClassVar[bool] = False
    # Its operands broadcast to its result, so their gradients are summed back to their shapes.
    broadcasts: ClassVar[bool] = False
    # Its attributes may hold a `Size` that is a Tensor.
    has_sizes: ClassVar[bool] = False
    # The operands of which only the shape matters, so that a loop need not keep their values.
    shape_operands: ClassVar[tuple[int, ...]] = ()
    # It gives its first operand a value for the next iteration, so it is needed whenever that is.
    closes_cycle: ClassVar[bool] = False
    # For a high-level op, the same function of its operands in other primitives.
    decomposition: Computation | None = None

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def multiplicands(self) -> tuple[int, ...]:
        """The operands of its products, which `mixed` takes in half precision."""
        return ()

    def mixed(self, half: DType) -> Primitive:
        """The same with its `multiplicands` of that type. It adds in float32, and gives float32."""
        return self

    def infer(self, *operands: TensorType) -> TensorType:
        """The result's type. Raises BadValueError or BadTypeError with the cause alone."""
        raise TypeError(f"{self.kind} has no shape rule")

    def evaluate(self, *operands: np.ndarray) -> Any:
        """The result by NumPy: the definition that every kernel is tested against."""
        raise TypeError(f"{self.kind} has no value of its own")

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        """The gradient for one operand, built from ops, or None where it has none."""
        return None

    def gradients(
        self, wanted: Sequence[int], grad: Tensor, result: Tensor, *operands: Tensor
    ) -> list[Tensor | None]:
        """Those for several operands. A primitive overrides it where they share much work."""
        return [self.gradient(index, grad, result, *operands) for index in wanted]

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        """The arithmetic that it takes, counting a multiply-add as two."""
        return 0

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        """Every way to compute it in pieces. With none, its operands are gathered."""
        return iter(())

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        """The primitive that gives the piece of the result that begins at `start` along `axis`."""
        return self

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        """The result for every group of a batch, or None where that takes a loop over them.

        At least one operand is `Batched`, and the groups share the others. Unless it `broadcasts`,
        its `shape_operands` are always shared, and have one group's shape.
        """
        return None

    def lower(self, emit: Emit, *operands: Node) -> Node:
        """Emit its nodes, now that shapes are fixed. It may be an operand itself."""
        return emit(self, *operands)

    def over_nothing(self, result: TensorType) -> Any:
        """Each element of a result that is not empty, though an operand is."""
        return 0

    def map_sizes(self, change: Callable[[Tensor], Any]) -> Self:
        """The same primitive, with each Tensor among its attributes replaced."""
        return _map_tensors(self, change) if self.size_tensors() else self

    def needs(self, op: Operation) -> list[Tensor]:
        """The tensors without which `op`, an op of this primitive, cannot run."""
        return [*op.inputs, *self.size_tensors()] if self.has_sizes else list(op.inputs)

    def size_tensors(self) -> list[Tensor]:
        """The Tensors among its attributes."""
        found: list[Tensor] = []
        if self.has_sizes:
            _collect_tensors(vars(self).values(), found)
        return found

    def __call__(self, *operands: Tensor) -> Tensor:
        """Add it to its operands' graph."""
        return operands[0].graph._add(self, operands)


@dataclass(frozen=True, kw_only=True)
class Contraction(Primitive):
    """Sums of products of its first two operands. Half-precision ones are added in float32."""

    # The result is those float32 sums, and each operand is float32 or half. Legalising sets it.
    wide_result: bool = field(default=False, repr=False)

    @property
    def multiplicands(self) -> tuple[int, ...]:
        return 0, 1

    def mixed(self, half: DType) -> Self:
        return replace(self, wide_result=True)

    def as_summed(self, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        """The operands' types as `infer` should see them."""
        if not self.wide_result:
            return operands
        return [TensorType(dtypes.float32, x.shape) if x.dtype.is_half else x for x in operands]


class DeclaredType(Primitive):
    """One whose result's type is an attribute."""

    type: TensorType

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type


class SameType(Primitive):
    """One whose result has its first operand's type."""

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


def _collect_tensors(values: Iterable[Any], found: list[Tensor]) -> None:
    for value in values:
        if type(value) is int:
            continue
        if isinstance(value, tuple):
            _collect_tensors(value, found)
        elif isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, Primitive):
            found += value.size_tensors()


def _map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple):
        return tuple(_map_tensors(item, change) for item in value)
    if isinstance(value, Primitive) and is_dataclass(value):
        changed = {f.name: _map_tensors(getattr(value, f.name), change) for f in fields(value)}
        return replace(value, **changed)
    return value


def require_kinds(kinds: str, *operands: TensorType) -> None:
    """Check that the operands share one element type, whose NumPy kind is among `kinds`."""
    dtype = operands[0].dtype
    for operand in operands[1:]:
        if operand.dtype is not dtype:
            raise BadTypeError(
                f"The element types differ: {dtype} and {operand.dtype}. Convert one with df.cast."
            )
    if dtypes.kind_of(dtype) not in kinds:
        allowed = " or ".join(_KIND_NAMES[kind] for kind in kinds)
        advice = "No device computes with that." if dtype.host_only else "Convert with df.cast."
        raise BadTypeError(f"It takes {allowed}, not {dtype}. {advice}")


def axis_by_axis(result: TensorType, operands: int, *, but: Any = ()) -> Iterator[Sharding]:
    """The shardings that cut every operand and the result along one and the same axis."""
    for axis in range(result.rank):
        if axis not in but:
            yield Sharding((axis,) * operands, axis)


def broadcast_shardings(result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
    """The shardings of a primitive whose operands broadcast to its result."""
    for axis, size in enumerate(result.shape):
        back = result.rank - axis
        spans = (o.rank >= back and o.shape[-back] == size for o in operands)
        axes = (o.rank - back if s else None for o, s in zip(operands, spans, strict=True))
        yield Sharding(tuple(axes), axis)
