"""The converters and decompositions, by operator.

    @converts("addmm")
    def addmm(call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta=1, alpha=1) -> Tensor: ...

A name stands for every overload, unless it says one, as "sum.dim_IntList" and "sum.default" do.
Outside ATen it has its namespace, as in "prims::iota". A Python function stands for itself.

A converter takes the schema's positional arguments, all of them, and those keywords that were
given. Tensors are ours, with None for a symbolic size. A symbolic number is a scalar tensor: int64,
float64 or bool. Keywords that the result's type already tells, such as `dtype`, are left out.

It gives a tensor, or a sequence with None for each result that is undefined. Each is then cast to
PyTorch's type, so a converter may stay in the type that it computes in. For arguments that it
cannot serve it raises UnimplementedError, with the cause and the way out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from dataflow import dtypes
from dataflow.core.graph import get_default_graph
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.ops.complex_numbers import real_type
from dataflow.ops.precision import working_type
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.sources import Constant
from dataflow.torch.symbols import Symbols
from dataflow.torch.types import dtype_of, number_as

F = TypeVar("F", bound=Callable[..., Any])

NO_GENERATOR = "It takes no `generator`. Call torch.manual_seed instead."


@dataclass
class Shared:
    """What the calls of one graph have in common."""

    # The key of all its random numbers: an int64 scalar.
    seed: Tensor | None
    symbols: Symbols = field(default_factory=Symbols)
    # Each scalar in each other type. A learning rate is cast once, for all the weights.
    casts: dict[tuple[Tensor, DType], Tensor] = field(default_factory=dict)
    # The checks that no run may go without.
    checks: list[Tensor] = field(default_factory=list)
    # How many operators have drawn random numbers.
    draws: int = 0


@dataclass(frozen=True)
class Call:
    """What a converter knows beside its arguments."""

    node: torch.fx.Node
    # PyTorch's result, as fake tensors: one, or a sequence.
    result: Any
    shared: Shared
    # It is for one part of complex numbers.
    is_part: bool = False
    # It is for this tensor of each list that a `_foreach_` operator takes.
    member: int | None = None
    # A random operator's own seed, if it does not take the graph's.
    seed: Any = None
    # Its bfloat16 operands and results are held in float32, as autocast's are.
    is_wide: bool = False

    @property
    def dtype(self) -> DType:
        """The type of the result, or of the first."""
        dtype = self.held_as(self._result(0).dtype)
        return real_type(dtype) if self.is_part else dtype

    def held_as(self, dtype: torch.dtype) -> DType:
        return dtypes.float32 if self.is_wide and dtype is torch.bfloat16 else dtype_of(dtype)

    @property
    def working(self) -> DType:
        """The type to compute that in: float32 for half precision, and uint8 for bool."""
        dtype = self.dtype
        return dtypes.uint8 if dtype.is_bool else working_type(dtype)

    def shape(self, number: int = 0) -> tuple[Size, ...]:
        """The sizes of a result: ints, and scalar tensors for those that vary."""
        return tuple(map(self.shared.symbols, self._result(number).shape))

    def example(self, position: int) -> Any:
        """A positional argument as PyTorch saw it, with fake tensors and symbolic numbers."""
        found: Any = torch.fx.node.map_arg(self.node.args[position], lambda node: node.meta["val"])
        return found[self.member] if self.member is not None and isinstance(found, list) else found

    def operand(self, value: Any, dtype: DType | None = None) -> Tensor:
        """A tensor or a Python number in a type, by default the working one."""
        dtype = dtype or self.working
        if not isinstance(value, Tensor):
            return get_default_graph()._add(Constant(number_as(value, dtype)))
        if value.dtype is dtype:
            return value
        if value._type.rank:
            return Cast(dtype)(value)
        casts = self.shared.casts
        if (value, dtype) not in casts:
            casts[value, dtype] = Cast(dtype)(value)
        return casts[value, dtype]

    def operands(self, *values: Any) -> list[Tensor]:
        dtype = self.working
        return [self.operand(value, dtype) for value in values]

    def _result(self, number: int) -> Any:
        return self.result[number] if isinstance(self.result, Sequence) else self.result


@dataclass(frozen=True)
class Converter:
    build: Callable[..., Any]
    # It only moves or adds up its operands' elements, so it serves each part of complex ones.
    is_linear: bool = False
    # It runs though nothing reads its result.
    is_check: bool = False


CONVERTERS: dict[Any, Converter] = {}
# For the calls that take or give complex numbers.
ON_COMPLEX: dict[Any, Converter] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def _declare(table: dict[Any, Any], operators: Sequence[Any], entry: Any) -> None:
    for operator in operators:
        is_aten = isinstance(operator, str) and "::" not in operator
        key = f"aten::{operator}" if is_aten else operator
        assert key not in table, f"{key} is declared twice"
        table[key] = entry


def converts(*operators: Any, on_complex: bool = False, **traits: bool) -> Callable[[F], F]:
    """Declare the converter of some operators. They are then left whole by tracing."""

    def declare(build: F) -> F:
        _declare(ON_COMPLEX if on_complex else CONVERTERS, operators, Converter(build, **traits))
        return build

    return declare


def decomposes(*operators: str) -> Callable[[F], F]:
    """Declare a function of PyTorch's tensors that is traced in place of some operators.

    It takes their arguments as given, changes no tensor in place, and may give NotImplemented.
    """

    def declare(function: F) -> F:
        _declare(DECOMPOSITIONS, operators, function)
        return function

    return declare


def find(table: dict[Any, Any], operator: Any) -> Any:
    """An overload's own entry, or else that of all the overloads, or else None."""
    if not hasattr(operator, "_schema"):
        return table.get(operator)
    schema = operator._schema
    if schema.is_mutable:
        return None
    return table.get(f"{schema.name}.{schema.overload_name or 'default'}") or table.get(schema.name)
