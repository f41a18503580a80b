"""Tensors of one element that Python reads, as `.item()` does.

An optimiser's step count, a flag in a buffer and `torch.rand([])` are all known before the run. So
they stay on the host, where Python may branch on them, and a device gets only the numbers that
come of them. Any other element is a symbol that only the run can tell.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from torch.fx import Node

from dataflow.torch import internals
from dataflow.torch.capture.traced import Value
from dataflow.torch.symbols import SYMBOLIC, fixed

if TYPE_CHECKING:
    from dataflow.torch.capture.recorder import Recorder

aten = torch.ops.aten
_UNKNOWN = object()


def _same(x: Any, *_: Any, **__: Any) -> Any:
    return x


def _second(_: Any, x: Any, **__: Any) -> Any:
    return x


_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    aten.add: lambda a, b, alpha=1: a + b * alpha,
    aten.sub: lambda a, b, alpha=1: a - b * alpha,
    aten.rsub: lambda a, b, alpha=1: b - a * alpha,
    aten.div: lambda a, b, rounding_mode=None: _UNKNOWN if rounding_mode else a / b,
    aten.floor_divide: operator.floordiv,
    aten.remainder: operator.mod,
    aten.minimum: torch.sym_min,
    aten.maximum: torch.sym_max,
    aten.abs: lambda a: torch.sym_max(a, -a),
    aten.logical_and: lambda a, b: (a != 0) & (b != 0),
    aten.logical_or: lambda a, b: (a != 0) | (b != 0),
    aten.logical_not: lambda a: a == 0,
    **{getattr(aten, x): getattr(operator, x) for x in "mul neg eq ne lt le gt ge".split()},  # noqa: SIM905
    **dict.fromkeys((aten._to_copy, aten.scalar_tensor, aten.view, aten.expand), _same),
    **dict.fromkeys((aten.select, aten.squeeze, aten.unsqueeze), _same),
}
# These read only the shape of their first operand.
_FILLS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.full, aten.full_like, aten.fill), _second),
    **dict.fromkeys((aten.zero, aten.zeros, aten.zeros_like), lambda *_, **__: 0),
    **dict.fromkeys((aten.ones, aten.ones_like), lambda *_, **__: 1),
}
_UNIFORM = {aten.rand, aten.rand_like}


@dataclass(frozen=True)
class Drawn:
    """A number in [0, 1), which follows from the seed of the call."""

    draw: int

    def of(self, seed: int) -> float:
        # As in PyTorch, it has the 24 bits of a float32.
        return (xxhash.xxh3_64_intdigest(self.draw.to_bytes(8), seed) >> 40) / 2**24


class Scalars:
    trace_seed = 0x5EED_0F_7ACE

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.seed = 0
        # What gives each node's element from its operands', or from the host.
        self._formulas: dict[Node, tuple[Callable[..., Any], Any, torch.dtype]] = {}
        self._numbers: dict[Node, Any] = {}
        self._drawn: dict[int, Any] = {}
        # The symbol of each element that only the run can tell, and the other way round.
        self._fetched: dict[Node, Any] = {}
        self._holders: dict[Any, Node] = {}
        # The nodes whose values come from the host, each with its number.
        self.hosted: dict[Node, Any] = {}

    def declare(self, value: Value, number: Callable[[], Any]) -> None:
        node = value.node
        assert node is not None

        def hosted() -> Any:
            self.hosted[node] = number()
            return self.hosted[node]

        self._formulas[node] = hosted, (), value.meta.dtype

    def declare_constant(self, value: Value, number: float) -> None:
        assert value.node is not None
        self._formulas[value.node] = lambda: number, (), value.meta.dtype

    def note(self, result: Value, applied: Any, args: Any, kwargs: dict[str, Any]) -> None:
        node, packet, dtype = result.node, applied.overloadpacket, result.meta.dtype
        if any(fixed(size) != 1 for size in result.meta.shape) or dtype.is_complex:
            return
        assert node is not None
        if packet in _UNIFORM and "draw" in node.meta:
            self.declare(result, partial(self._draw, node.meta["draw"]))
        elif formula := _ARITHMETIC.get(packet) or _FILLS.get(packet):
            operands = [None, *args[1:]] if packet in _FILLS else args
            nodes = [self._recorder.read(x) if isinstance(x, Value) else x for x in operands]
            if node not in nodes:
                self._formulas[node] = partial(formula, **kwargs), nodes, dtype

    def item(self, value: Value) -> Any:
        recorder, node = self._recorder, self._recorder.read(value)
        if (number := self.number(node)) is not None:
            return number
        if value.meta.dtype.is_complex:
            recorder.refuse("A complex element cannot be read. Return the tensor.")
        if node not in self._fetched:
            self._fetched[node] = self._unknown(node)
        return self._fetched[node]

    def holder(self, number: Any) -> Node | None:
        """The tensor whose element this is, if only the run can tell it."""
        return self._holders.get(number.node.expr)

    def has_elements(self, expression: Any) -> bool:
        return not self._holders.keys().isdisjoint(expression.free_symbols)

    def require(self, condition: Any, message: str) -> None:
        """Fail the run unless it holds. It is put in new symbols, of which nothing is assumed."""
        symbols = sorted(condition.free_symbols & self._holders.keys(), key=str)
        fresh = {x: _symbol(self._unknown(self._holders[x])) for x in symbols}
        holds = self._recorder.numbers.of_expression(condition.xreplace(fresh), bool)
        self._recorder.emit(aten._assert_scalar.default, (holds, message), {}, None)

    def _unknown(self, holder: Node) -> Any:
        recorder = self._recorder
        number = internals.unknown_number(recorder.numbers.environment, holder.meta["val"].dtype)
        node = recorder.emit(aten._local_scalar_dense.default, (holder,), {}, number)
        recorder.numbers.note_element(number, node)
        self._holders[_symbol(number)] = holder
        return number

    def number(self, node: Node) -> Any:
        """Its element, if the host knows it before the run."""
        if not self._is_known(node):
            return None
        if node not in self._numbers:
            formula, operands, dtype = self._formulas[node]
            numbers = [self.number(x) if isinstance(x, Node) else x for x in operands]
            if any(x is None for x, y in zip(numbers, operands, strict=True) if y is not None):
                return None
            result = formula(*(_as(x, None) for x in numbers))
            self._numbers[node] = None if result is _UNKNOWN else _as(result, dtype)
        return self._numbers[node]

    def _is_known(self, node: Node) -> bool:
        pending, seen = [node], set()
        while pending:
            if (each := pending.pop()) in seen or each in self._numbers:
                continue
            seen.add(each)
            # A long chain would be slow to work out, and would overflow Python's stack.
            if each not in self._formulas or len(seen) > 100:
                return False
            for operand in self._formulas[each][1]:
                if isinstance(operand, Node):
                    pending.append(operand)
                elif isinstance(operand, SYMBOLIC) and not self._recorder.numbers.is_known(operand):
                    return False
        return True

    def _draw(self, draw: int) -> Any:
        if draw not in self._drawn:
            source = Drawn(draw)
            self._drawn[draw] = self._recorder.numbers.input(source.of(self.seed), source)
        return self._drawn[draw]


def _symbol(number: Any) -> Any:
    (symbol,) = number.node.expr.free_symbols
    return symbol


def _as(number: Any, dtype: torch.dtype | None) -> Any:
    """A number as a tensor of this type holds it. With no type, as arithmetic takes it."""
    is_bool = isinstance(number, bool | torch.SymBool)
    if dtype is torch.bool:
        return number if is_bool else number != 0
    if is_bool:
        number = torch.sym_ite(number, 1, 0) if isinstance(number, SYMBOLIC) else int(number)
    if dtype is None:
        return number
    return torch.sym_float(number) if dtype.is_floating_point else torch.sym_int(number)
