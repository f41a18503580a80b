"""Writes expressions as C statements, one named constant each, within nested blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from dataflow.dtypes import DType
from dataflow.support.symbolic.arithmetic import divides
from dataflow.support.symbolic.size import varies
from workers.codegen import arithmetic
from workers.codegen.arithmetic import literal, register_type, splat
from workers.codegen.expression import (
    Apply,
    Count,
    Expression,
    Fold,
    Given,
    Inside,
    Literal,
    Load,
    Lookup,
)
from workers.codegen.index import Counter, Index
from workers.codegen.source import size

# A 4 x 4 window. Unrolling larger ones costs more to compile than it saves.
_LONGEST_UNROLLED = 16


@dataclass(frozen=True)
class Store:
    buffer: str
    offset: Index
    value: Expression


@dataclass
class Scope:
    """One C block. What depends on `lane` is a vector over `width` consecutive values of it."""

    names: dict[Counter, str]
    index_type: str = "long"
    lane: Counter | None = None
    width: int = 1
    helpers: dict[str, None] = field(default_factory=dict)
    # The first lane is a multiple of the width, so some vectors can be shown to be aligned.
    is_aligned: bool = False
    _declared: dict[Expression, str] = field(default_factory=dict)
    _lines: list[str] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def inner(self, lane: Counter | None = None, width: int = 1, is_aligned: bool = False) -> Scope:
        """A block within this one, which sees what has been declared so far."""
        names, declared = dict(self.names), dict(self._declared)
        lanes = replace(self, lane=lane, width=width, is_aligned=is_aligned)
        return replace(lanes, names=names, _declared=declared, _lines=[])

    def take(self) -> str:
        """The statements written since the last call."""
        text, self._lines = "\n".join(self._lines), []
        return text

    def hoist(self, roots: Iterable[Expression], loops: Collection[Counter]) -> str:
        """The statements for all that stays the same throughout these loops."""
        pending, seen = list(roots)[::-1], set()
        while pending:
            expression = pending.pop()
            if expression.counters.isdisjoint(loops):
                self._name(expression)
            elif expression not in seen and not isinstance(expression, Fold):
                seen.add(expression)
                pending += expression.parts[::-1]
        return self.take()

    def assign(self, name: str, expression: Expression) -> str:
        """The statements that declare `name`, at the block's full width."""
        value = self._operand(expression, self.width)
        self._lines.append(f"const {register_type(expression.dtype, self.width)} {name} = {value};")
        return self.take()

    def recall(self, expression: Expression, value: str) -> None:
        """Take an expression's value from this C, in place of computing it."""
        self._declared[expression] = self._declare("kept", expression.dtype, self.width, value)

    def store(self, stores: Iterable[Store]) -> str:
        """The statements that do the stores. Every load comes first, so buffers may be shared."""
        return "\n".join(filter(None, self.compute_then_store(stores)))

    def compute_then_store(self, stores: Iterable[Store]) -> tuple[str, str]:
        values = [(store, self._operand(store.value, self.width)) for store in stores]
        computing = self.take()
        for store, value in values:
            offset, lanes = store.offset.c(self.names), (self.width, self._aligns(store.offset))
            dtype = store.value.dtype
            self._lines.append(arithmetic.store(value, store.buffer, offset, dtype, *lanes))
        return computing, self.take()

    def _aligns(self, offset: Index) -> bool:
        """A counter with no name counts as zero."""
        if not self.is_aligned:
            return False
        lane = {self.lane, *(counter for counter, name in self.names.items() if not name)}
        others = (step for atom, step in offset.terms if atom not in lane)
        return all(divides(self.width, x) for x in (offset.constant, *others))

    def _width_of(self, expression: Expression) -> int:
        return self.width if self.lane in expression.counters else 1

    def _operand(self, expression: Expression, width: int) -> str:
        name = self._name(expression)
        return name if self._width_of(expression) == width else splat(name, expression.dtype, width)

    def _fresh(self, label: str) -> str:
        return f"{label}_{next(self._numbers)}"

    def _declare(self, label: str, dtype: DType, width: int, value: str) -> str:
        name = self._fresh(label)
        self._lines.append(f"const {register_type(dtype, width)} {name} = {value};")
        return name

    def _name(self, expression: Expression) -> str:
        if expression not in self._declared:
            self._declared[expression] = self._write(expression)
        return self._declared[expression]

    def _write(self, expression: Expression) -> str:
        dtype, width = expression.dtype, self._width_of(expression)
        match expression:
            case Given(name=name):
                return name
            case Literal(value=value):
                return self._declare("fill", dtype, 1, literal(value, dtype))
            case Fold():
                return self._fold(expression)
            case Apply(primitive=primitive, operands=operands):
                names = [self._operand(operand, width) for operand in operands]
                text = arithmetic.apply(primitive, names, operands[-1].dtype, width, self.helpers)
                if text in names and text.isidentifier():
                    return text
                return self._declare(primitive.kind, dtype, width, text)
        for counter in (counter for index in expression.indices for counter in index.counters):
            if isinstance(counter, Lookup) and counter not in self.names:
                last = size(counter.size - 1, "last")
                position = f"clamp((long){self._name(counter.position)}, 0L, (long){last})"
                self.names[counter] = self._fresh("position")
                self._lines.append(f"const {self.index_type} {self.names[counter]} = {position};")
        label = {Load: "x", Count: "count", Inside: "inside"}[type(expression)]
        if width == 1:
            return self._declare(label, dtype, 1, self._scalar(expression, self.names))
        return self._declare(label, dtype, width, self._vector(expression))

    def _scalar(self, expression: Expression, names: Mapping[Counter, str]) -> str:
        if isinstance(expression, Count):
            if expression.dtype.size == 8 and self.index_type != "long":
                names = {counter: name and f"(long){name}" for counter, name in names.items()}
            return expression.index.c(names)
        assert isinstance(expression, Load | Inside)
        condition = " && ".join(bound.c(names) for bound in expression.bounds)
        if isinstance(expression, Inside):
            return condition
        element = arithmetic.load(expression.buffer, expression.offset.c(names), expression.dtype)
        return f"{condition} ? {element} : 0" if condition else element

    def _vector(self, expression: Expression) -> str:
        assert self.lane is not None
        dtype, width = expression.dtype, self.width
        vector = register_type(dtype, width)
        strides = [index.stride(self.lane) for index in expression.indices]
        if isinstance(expression, Count) and strides[0] is not None:
            step = 1 if varies(strides[0]) else strides[0]
            steps = f"({vector})({', '.join(str(lane * step) for lane in range(width))})"
            if varies(strides[0]):
                steps += f" * ({vector})(({register_type(dtype)}){size(strides[0], 'stride')})"
            return f"({vector})({self._scalar(expression, self.names)}) + {steps}"
        if isinstance(expression, Load) and strides[0] == 1 and set(strides[1:]) <= {0}:
            offset, is_aligned = expression.offset.c(self.names), self._aligns(expression.offset)
            text = arithmetic.load(expression.buffer, offset, dtype, width, is_aligned)
            condition = " && ".join(bound.c(self.names) for bound in expression.bounds)
            return f"{condition} ? {text} : ({vector})0" if condition else text
        lanes = self._fresh("lanes")
        element = self._scalar(
            expression, self.names | {self.lane: f"({self.names[self.lane]} + lane)"}
        )
        self._lines += [
            f"{register_type(dtype)} {lanes}[{width}];",
            f"for (int lane = 0; lane < {width}; lane++) {{",
            f"{lanes}[lane] = {element};",
            "}",
        ]
        gathered = f"{'-' if dtype.is_bool else ''}vload{width}(0, {lanes})"
        if None in strides:
            return gathered
        if isinstance(expression, Inside):
            whole = "-1"
        elif isinstance(expression, Load) and strides[0] == 1:
            offset = expression.offset.c(self.names)
            whole = arithmetic.load(expression.buffer, offset, dtype, width)
        else:
            return gathered
        # A bound that holds, or fails, for the first lane and the last does so for all.
        last = self.names | {self.lane: f"({self.names[self.lane]} + {width - 1})"}
        ends = [(bound.c(self.names), bound.c(last)) for bound in expression.bounds]
        inside = (f"{first} && {final}" for first, final in ends)
        outside = (f"!({first} || {final})" for first, final in ends)
        name = self._fresh("run")
        self._lines[-4:] = [
            f"{vector} {name};",
            f"if ({' && '.join(inside)}) {{",
            f"{name} = {whole};",
            f"}} else if ({' || '.join(outside)}) {{",
            f"{name} = 0;",
            "} else {",
            *self._lines[-4:],
            f"{name} = {gathered};",
            "}",
        ]
        return name

    def _fold(self, fold: Fold) -> str:
        body = self.inner(self.lane, self.width, self.is_aligned)
        for each in fold.carried:
            dtype, name = each.variable.dtype, self._fresh(each.variable.name)
            initial = splat(
                literal(each.initial.value, dtype), dtype, self._width_of(each.variable)
            )
            type = register_type(dtype, self._width_of(each.variable))
            self._lines.append(f"{type} {name} = {initial};")
            body._declared[each.variable] = name
        unrolled = (
            len(fold.loops) > 1 and math.prod(x.size for x in fold.loops) <= _LONGEST_UNROLLED
        )
        for loop in fold.loops:
            name = body.names[loop] = self._fresh("tap")
            self._lines += ["#pragma unroll"] * unrolled
            end = loop.size if unrolled else size(loop.size, "taps")
            self._lines.append(f"for ({self.index_type} {name} = 0; {name} < {end}; {name}++) {{")
        updates = [body._operand(c.update, self._width_of(c.variable)) for c in fold.carried]
        self._lines.append(body.take())
        for each, update in zip(fold.carried, updates, strict=True):
            self._lines.append(f"{body._declared[each.variable]} = {update};")
        self._lines += ["}"] * len(fold.loops)
        return body._declared[fold.carried[0].variable]
