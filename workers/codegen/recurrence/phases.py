"""Orders one step of a recurrence as phases: loops over elements, and the products between them.

A product's operand and result, and each state, have a buffer in scratch memory. All else is worked
out where it is needed, so a cell's gates take one loop however they are sliced and joined.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dataflow import dtypes
from dataflow.dtypes import DType
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Concat, Pad, Slice
from dataflow.support.symbolic.size import varies
from dataflow.support.traversal import reachable
from placement.fusion.kernel import Kernel
from placement.targets.loops.persistent import Recurrence
from workers.codegen.contraction.packing import Packing
from workers.codegen.elements import Elements
from workers.codegen.expression import Apply, Given
from workers.codegen.index import Counter
from workers.codegen.scope import Store
from workers.codegen.source import Argument, Target

# A row of gates is cut into no more runs than this, whose elements one iteration computes together.
_MOST_RUNS = 8


@dataclass(frozen=True)
class Sweep:
    """A loop over the rows and some columns."""

    row: Counter
    column: Counter
    stores: Sequence[Store]


@dataclass(frozen=True)
class Product:
    """`result = rows @ weights`, by the names of their buffers. `packed` is the weights' copy."""

    rows: str
    weights: str
    packed: str
    result: str
    inner: int
    columns: int
    is_transposed: bool
    weights_dtype: DType
    # Its rows are held as bfloat16 if terms are paired, and otherwise in the type of the sums.
    packing: Packing

    @property
    def steps(self) -> int:
        return self.packing.steps(self.inner)


class Buffer(NamedTuple):
    name: str
    dtype: DType
    width: int


class _Destination(NamedTuple):
    buffer: str
    value: int
    dtype: DType


class _StepElements(Elements):
    """Loads the values that have a buffer."""

    def __init__(self, step: Kernel, homes: Mapping[int, str], arguments: list[Argument]) -> None:
        super().__init__(step, {0: Given(dtypes.int64, "step")})
        self._homes, self.arguments = homes, arguments

    def _buffer_of(self, value: int) -> str | None:
        return self._homes.get(value)


class Phases:
    """State `n` is in `stateN` and its next value in `nextN`. A stack's row is `stackN`."""

    def __init__(self, recurrence: Recurrence, outputs: Mapping[int, str], target: Target) -> None:
        self._target = target
        step = self._step = recurrence.step
        count = len(step.outputs)
        self.batch = recurrence.products[0][1].type.shape[0]
        self._arguments: list[Argument] = []
        self._homes = {value: f"in{value - 1}" for value in range(1, len(step.inputs))}
        self.states = [self._buffer(f"state{n}", 1 + n) for n in range(count)]
        self.temporaries: list[Buffer] = []
        self.products: list[Product] = []
        # Each with the output that it is a row of, and whether those are filled from the last.
        self.stacks: list[tuple[Buffer, str, bool]] = []
        wanted = [self._to(f"next{n}", value) for n, value in enumerate(step.outputs)]
        for n, stack in enumerate(recurrence.stacks):
            if output := outputs.get(count + n):
                self.stacks.append((self._buffer(f"stack{n}", stack.value), output, stack[1]))
                wanted.append(self._to(f"stack{n}", stack.value))
        self.before = self._sweeps([self._to(f"state{n}", 1 + n) for n in range(count)])
        self._homes |= {1 + n: f"state{n}" for n in range(count)}
        self.after = self._sweeps([self._to(x, 1 + n) for n, x in outputs.items() if n < count])
        self.each_step = list(self._ordered(wanted))

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """The step's scalar constants, which are no values of the kernel itself."""
        return tuple(replace(x, constant=None) for x in self._arguments)

    def _ordered(self, wanted: list[_Destination]) -> Iterator[Sweep | Product]:
        """Each value is stored as soon as the products behind it are done."""
        step = self._step
        needed = reachable((x.value for x in wanted), self._operands)
        products = [value for value, _ in step.find_all(MatMul) if value in needed]
        depths: list[int] = []
        for value in range(len(step.inputs) + len(step.body)):
            deepest = max((depths[x] for x in self._operands(value)), default=0)
            depths.append(deepest + (value in products))
        for depth in range(max(depths) + 1):
            due = [x for x in wanted if depths[x.value] == depth]
            rows = {x: self._rows_of(x, due) for x in products if depths[x] == depth + 1}
            yield from self._sweeps([x for x in due if self._homes.get(x.value) != x.buffer])
            for buffer, value, dtype in due:
                if dtype is step.type_of(value).dtype:
                    self._homes.setdefault(value, buffer)
            for value, buffer in rows.items():
                yield self._product(value, buffer, wanted)

    def _packing(self, product: int) -> Packing:
        rows, weights = self._operands(product)
        if self._target.schedule != "cpu" or self._width(rows) % 2:
            return Packing()
        return Packing.of(self._target, *(self._step.type_of(x).dtype for x in (rows, weights)))

    def _rows_of(self, product: int, due: list[_Destination]) -> str:
        """The buffer of its first operand. If none is due, one is added."""
        value = self._operands(product)[0]
        dtype = self._step.type_of(value if self._packing(product).terms > 1 else product).dtype
        if value in self._homes and self._step.type_of(value).dtype is dtype:
            return self._homes[value]
        if found := [x.buffer for x in due if (x.value, x.dtype) == (value, dtype)]:
            return found[0]
        self.temporaries.append(Buffer(name := f"rows{product}", dtype, self._width(value)))
        due.append(_Destination(name, value, dtype))
        return name

    def _product(self, value: int, rows: str, wanted: Sequence[_Destination]) -> Product:
        instruction = self._step.body[value - len(self._step.inputs)]
        assert isinstance(instruction.primitive, MatMul)
        operand, weights = instruction.operands
        if (result := next((x.buffer for x in wanted if x.value == value), None)) is None:
            self.temporaries.append(self._buffer(result := f"product{value}", value))
        self._homes[value] = result
        product = Product(
            rows,
            self._homes[weights],
            f"packed{value}",
            result,
            self._width(operand),
            self._width(value),
            instruction.primitive.transpose_b,
            self._step.type_of(weights).dtype,
            self._packing(value),
        )
        self.products.append(product)
        return product

    def _sweeps(self, destinations: Sequence[_Destination]) -> list[Sweep]:
        by_run: defaultdict[int, list[_Destination]] = defaultdict(list)
        shared = math.gcd(*(x for each in destinations for x in self._pieces(each.value)))
        for each in destinations:
            width = self._width(each.value)
            runs = shared, math.gcd(*self._pieces(each.value)), width
            by_run[next(x for x in runs if 0 < x <= width <= _MOST_RUNS * x)].append(each)
        return [self._sweep(*pair) for pair in by_run.items()]

    def _sweep(self, run: int, destinations: Sequence[_Destination]) -> Sweep:
        row, column, stores = Counter(self.batch), Counter(run), []
        elements = _StepElements(self._step, self._homes, self._arguments)
        for buffer, value, dtype in destinations:
            width = self._width(value)
            for start in range(0, width, run):
                offset = row.index * width + column.index + start
                element = elements.at(value, offset)
                if element.dtype is not dtype:
                    element = Apply(dtype, Cast(dtype), (element,))
                stores.append(Store(buffer, offset, element))
        return Sweep(row, column, stores)

    def _pieces(self, value: int) -> list[int]:
        """The widths of it, and of what is sliced and joined to make it, but for single columns."""
        step, found = self._step, [value]
        for each in reachable([value], lambda x: () if x in self._homes else self._operands(x)):
            if each not in self._homes and self._operands(each):
                primitive = step.body[each - len(step.inputs)].primitive
                if isinstance(primitive, Concat | Pad | Slice) and self._is_rows(each):
                    found += each, *self._operands(each)
        widths = (self._width(x) for x in found if self._is_rows(x))
        return [width for width in widths if width > 1]

    def _is_rows(self, value: int) -> bool:
        shape = self._step.type_of(value).shape
        return shape[:1] == (self.batch,) and not any(map(varies, shape[1:]))

    def _operands(self, value: int) -> tuple[int, ...]:
        first = len(self._step.inputs)
        return self._step.body[value - first].operands if value >= first else ()

    def _width(self, value: int) -> int:
        return math.prod(self._step.type_of(value).shape[1:])

    def _buffer(self, name: str, value: int) -> Buffer:
        return Buffer(name, self._step.type_of(value).dtype, self._width(value))

    def _to(self, buffer: str, value: int) -> _Destination:
        return _Destination(buffer, value, self._step.type_of(value).dtype)
