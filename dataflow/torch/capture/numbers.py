"""The symbolic numbers of a trace: sizes, Python numbers that are inputs, and fetched elements.

Arithmetic on numbers that the host knows before the run, such as Adam's bias corrections, is done
there in Python's floats, and only its results are fed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from dataflow.errors import UnimplementedError
from dataflow.torch import internals
from dataflow.torch.symbols import fixed

# By the names of SymPy's classes, and of those that PyTorch adds.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "Abs": operator.abs,
    "Identity": operator.pos,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": torch.sym_not,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Where": torch.sym_ite,
    "ToFloat": torch.sym_float,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    "BitwiseFn_bitwise_xor": operator.xor,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), math.trunc),
    **dict.fromkeys(("RoundToInt", "RoundDecimal"), round),
}
_ASSOCIATIVE = {"Add", "Mul", "Max", "Min", "And", "Or"}
_NUMBER_CLASSES = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}


class _Printer(internals.PythonPrinter):
    """It keeps all of a float's digits, and brackets each operand."""

    def _print_Float(self, expr: Any) -> str:
        return f"({float(expr)!r})"

    def _print_ToFloat(self, expr: Any) -> str:
        return f"float({self._print(expr.args[0])})"

    def _print_FloatTrueDiv(self, expr: Any) -> str:
        return "(({}) / ({}))".format(*map(self._print, expr.args))

    def _print_FloatPow(self, expr: Any) -> str:
        return "(({}) ** ({}))".format(*map(self._print, expr.args))

    def _print_FloorDiv(self, expr: Any) -> str:
        return "(({}) // ({}))".format(*map(self._print, expr.args))

    def _print_Not(self, expr: Any) -> str:
        return f"(not {self._print(expr.args[0])})"

    _print_IntTrueDiv = _print_FloatTrueDiv


def compiled(symbols: Sequence[Any], expressions: Iterable[Any], joint: str = ", ") -> Any:
    """A Python function of the symbols' values, which gives the expressions'."""
    body = "".join(f"({_Printer().doprint(x)}){joint}" for x in expressions)
    body += "True" if joint == " and " else ""
    return eval(f"lambda {', '.join(map(str, symbols))}: ({body})", {"math": math, "torch": torch})


class Numbers:
    def __init__(self, graph: Graph) -> None:
        self.environment = internals.shape_environment()
        self._graph = graph
        self._nodes: dict[Hashable, Node] = {}
        # The placeholder and axis that give each size.
        self.sizes: dict[Any, tuple[Node, int]] = {}
        # What gives each number that the host knows before the run.
        self.known: dict[Any, Any] = {}
        # The expression that each placeholder is fed.
        self.fed: dict[Node, Any] = {}
        # For each number that only the run can tell, what makes its node.
        self._computed: dict[Any, Callable[[], Node]] = {}
        self.has_elements = False
        # What gives each of those that Python has decided by, and what it found.
        self.decided: dict[Any, Any] = {}
        self._facts: list[Any] = []

    def size(self, hint: int) -> Any:
        """0 and 1 stay as they are, since broadcasting and strides treat them apart."""
        return hint if hint < 2 else internals.new_symbol(self.environment, hint, is_size=True)

    def input(self, hint: float, source: Any) -> Any:
        number = internals.new_symbol(self.environment, hint, is_size=False)
        self.known[number.node.expr] = source
        return number

    def note_computed(self, number: Any, node: Callable[[], Node]) -> None:
        if isinstance(expression := number.node.expr, sympy.Symbol):
            self._computed.setdefault(expression, node)

    def note_element(self, number: Any, node: Node) -> None:
        """The number is a tensor's element, which this node gives."""
        self.has_elements = True
        if isinstance(number, torch.SymBool):
            # PyTorch writes a bool as an integer that equals 1.
            (symbol,) = number.node.expr.free_symbols
            self._computed[symbol] = partial(self._graph.call_function, torch.sym_ite, (node, 1, 0))
            self._nodes[number.node.expr, bool] = node
        else:
            self.note_computed(number, lambda: node)

    def note_decision(self, fact: Any, sources: dict[Any, Any]) -> None:
        self.decided |= sources
        self._facts.append(fact)

    def is_known(self, number: Any) -> bool:
        return number.node.expr.free_symbols <= self.known.keys() | self.sizes.keys()

    def node(self, number: Any) -> Any:
        """A node that computes it, or a Python number."""
        if (value := fixed(number)) is not None:
            return value
        return self.of_expression(number.node.expr, number.node.pytype)

    def of_expression(self, expression: Any, kind: type | None = None) -> Any:
        kind = kind or _kind(expression)
        if not expression.free_symbols:
            return kind(expression)
        if (expression, kind) not in self._nodes:
            node = self._nodes[expression, kind] = self._built(expression, kind)
            self._describe(node, expression, kind)
        return self._nodes[expression, kind]

    def conditions(self) -> list[Any]:
        """All that the trace has assumed about its sizes and input numbers."""
        environment, found = self.environment, []
        for symbol in (*self.sizes, *self.known):
            bounds = environment.var_to_range[symbol]
            if symbol.is_integer and bounds.lower.is_Integer:
                found.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
            if symbol.is_integer and bounds.upper.is_Integer:
                found.append(sympy.Le(symbol, bounds.upper, evaluate=False))
        found += [guard.expr for guard in environment.guards]
        return list(dict.fromkeys([*found, *self._facts]))

    def _built(self, expression: Any, kind: type) -> Node:
        graph = self._graph
        if expression in self.sizes:
            return graph.call_function(torch.ops.aten.sym_size.int, self.sizes[expression])
        if expression.free_symbols <= self.known.keys():
            node = graph.placeholder("number")
            self.fed[node] = expression
            return node
        if expression in self._computed:
            return self._computed[expression]()
        name = type(expression).__name__
        if name == "Piecewise":
            (first, test), *others = expression.args
            parts = [test, first, sympy.Piecewise(*others)]
            return graph.call_function(torch.sym_ite, tuple(map(self.of_expression, parts)))
        if name.startswith("OpaqueUnaryFn_"):
            function = internals.symbolic_function(name.removeprefix("OpaqueUnaryFn_"))
        elif (function := _FUNCTIONS.get(name)) is None:
            raise UnimplementedError(f"No device can work out the number {expression}.")
        if name in _ASSOCIATIVE and len(expression.args) > 2:
            *rest, last = expression.args
            operands = [reduce(expression.func, rest), last]
        else:
            operands = expression.args
        return graph.call_function(function, tuple(map(self.of_expression, operands)))

    def _describe(self, node: Node, expression: Any, kind: type) -> None:
        if "val" not in node.meta:
            inner = internals.symbolic_node(expression, self.environment, kind)
            node.meta["val"] = _NUMBER_CLASSES[kind](inner)


def _kind(expression: Any) -> type:
    if not isinstance(expression, sympy.Expr):
        return bool
    return int if expression.is_integer else float
