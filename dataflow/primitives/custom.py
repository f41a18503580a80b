"""A user's own OpenCL kernel.

The user's rules are Python functions, and run only in the driver. Lowering applies them, so that
what reaches a worker is plain data.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from dataflow.core import shapes
from dataflow.core.shapes import Shape, TensorType
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.errors import BadTypeError, BadValueError, UnimplementedError
from dataflow.primitives.base import DeclaredType, Emit, Primitive, Sharding
from dataflow.primitives.standalone import Standalone

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node

Rule = Callable[..., Any]


class _UndecidedError(Exception):
    """A shape rule needs the value of a size that is not known yet."""


class _UnknownSize:
    """Stands for None in a shape rule. Arithmetic leaves it unknown, and no test can pass on it."""

    def _itself(self, *others: Any) -> _UnknownSize:
        return self

    def _undecided(self, *others: Any) -> NoReturn:
        raise _UndecidedError

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _itself
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _itself
    __pow__ = __rpow__ = __lshift__ = __rshift__ = __ceil__ = __floor__ = __abs__ = _itself
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __float__ = _undecided

    def __eq__(self, other: object) -> bool:
        """Two unknown sizes pass for equal, so that a rule may check that shapes agree."""
        return other is self or self._undecided()

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "None"


_UNKNOWN = _UnknownSize()


@dataclass(frozen=True, eq=False)
class CustomOp(Primitive):
    """What `custom_kernel` was given. It lowers to `CustomKernel`."""

    source: str = field(repr=False)
    function: str
    defined_at: str
    shape: Rule
    dtype: DType | None
    arguments: Rule | None
    global_size: Rule | None
    local_size: Rule | Sequence[int] | None
    derivative: Rule | None
    cost: Rule | None
    batched: tuple[int, ...]

    @property
    def kind(self) -> str:
        return "custom_kernel"

    def infer(self, *operands: TensorType) -> TensorType:
        result = TensorType(self.dtype or operands[0].dtype, None)
        if any(x.shape is None for x in operands):
            return result
        # The user's rules are never given a symbolic size.
        given = [
            tuple(_UNKNOWN if size is None else int(size) for size in x.shape) for x in operands
        ]
        try:
            sizes = _listed(self._ask("shape", self.shape, given))
            return result.with_shape(shapes.as_shape(None if s is _UNKNOWN else s for s in sizes))
        except _UndecidedError:
            return result

    def gradients(
        self, wanted: Sequence[int], grad: Tensor, result: Tensor, *operands: Tensor
    ) -> list[Tensor | None]:
        if self.derivative is None:
            raise BadValueError(
                f"{result.op._origin} has no gradient. Give custom_kernel one, or put its result "
                "through df.stop_gradient."
            )
        parts = _listed(self.derivative(grad, result, *operands))
        if len(parts) != len(operands):
            raise BadValueError(
                f"The gradient of {result.op._origin} gave {len(parts)} values for "
                f"{len(operands)} inputs. Give None for an input that has none."
            )
        for part, x in ((parts[index], operands[index]) for index in wanted):
            if part is not None and not (isinstance(part, Tensor) and part.dtype is x.dtype):
                raise BadTypeError(
                    f"The gradient of {result.op._origin} gave {part!r:.80} for a {x.dtype} input."
                )
        return [parts[index] for index in wanted]

    def lower(self, emit: Emit, *operands: Node) -> Node:
        kernel = self.kernel_for([operand.type for operand in operands])
        # No buffer is empty, but the kernel must run all the same.
        return emit(
            kernel,
            *(
                x if x.type.size else emit.constant(np.zeros(1, x.type.dtype.dtype))
                for x in operands
            ),
        )

    def kernel_for(self, operands: Sequence[TensorType]) -> CustomKernel:
        result, given = self.infer(*operands), [x.shape for x in operands]
        if not result.is_fixed:
            raise BadValueError(f"Its `shape` gave {result}: every size must be a number.")
        for position in self.batched:
            if not result.rank or given[position][:1] != result.shape[:1]:
                raise BadValueError(
                    f"Input {position} is `batched`, but its first size is not that of the result, "
                    f"which is {result}."
                )
        grid = self._work_size("global_size", self.global_size, given) or (result.size,)
        group = self._work_size("local_size", self.local_size, given)
        if result.size and 0 in grid:
            raise BadValueError(f"Its `global_size` is {grid}, which would leave the result unset.")
        if group and (0 in group or len(group) != len(grid) or any(np.mod(grid, group))):
            raise BadValueError(f"The global size {grid} is no multiple of the local size {group}.")
        values = _listed(self._ask("arguments", self.arguments, given)) if self.arguments else []
        if not all(isinstance(value, int | float | np.number | np.bool_) for value in values):
            raise BadTypeError(f"Its `arguments` must be numbers, not {values!r:.80}.")
        work = int(self._ask("cost", self.cost, given)) if self.cost else result.size
        label = f"The kernel '{self.function}' ({self.defined_at})"
        plain = self.source, self.function, label, result, tuple(values), grid, group, work
        return CustomKernel(*plain, self, tuple(operands))

    def _work_size(self, argument: str, rule: Any, given: list[Shape]) -> tuple[int, ...] | None:
        if rule is None:
            return None
        sizes = _listed(self._ask(argument, rule, given) if callable(rule) else rule)
        if not 1 <= len(sizes) <= 3 or not all(_is_count(size) for size in sizes):
            raise BadValueError(f"Its `{argument}` is one to three counts, not {sizes!r:.80}.")
        return tuple(map(operator.index, sizes))

    def _ask(self, argument: str, rule: Rule, given: list[Shape]) -> Any:
        try:
            return rule(*given)
        except _UndecidedError:
            raise
        except Exception as error:
            raise BadValueError(f"Its `{argument}` raised {error!r} for {given}.") from error


@dataclass(frozen=True)
class CustomKernel(Standalone, DeclaredType):
    """One launch of a function that takes its operands, its result and then `arguments`."""

    source: str = field(repr=False)
    function: str
    label: str = field(repr=False)  # names it in errors
    type: TensorType
    arguments: tuple[Any, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    work: int
    # What a piece of it is made from. A copy that has left the driver lacks the first.
    op: CustomOp | None = field(default=None, repr=False, compare=False)
    operands: tuple[TensorType, ...] = field(default=(), repr=False, compare=False)
    # The loops and arms that it was built in. It may not be safe to run anywhere else.
    within: tuple[Any, ...] = field(default=(), repr=False)

    needs_opencl = True

    @property
    def kind(self) -> str:
        return "custom_kernel"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"op": None}

    def evaluate(self, *operands: np.ndarray) -> Any:
        raise UnimplementedError(f"{self.label} can run only on an OpenCL device.")

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return self.work

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        if self.op and self.op.batched and operands == self.operands:
            axes = (0 if position in self.op.batched else None for position in range(len(operands)))
            yield Sharding(tuple(axes), 0)

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        assert self.op is not None
        operands = [
            x.with_shape((shape[0], *x.shape[1:])) if position in self.op.batched else x
            for position, x in enumerate(self.operands)
        ]
        piece = self.op.kernel_for(operands)
        if piece.type.shape != tuple(shape):
            raise BadValueError(
                f"{self.label} is `batched`, but gives {self.type} for the whole batch and "
                f"{piece.type} for {shape[0]} rows."
            )
        return replace(piece, within=self.within)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def _is_count(size: Any) -> bool:
    return isinstance(size, int | np.integer) and bool(size >= 0)
