"""The epilogue of a convolution that shares its kernel with a max-pool.

Elementwise work comes both before the pool and after it. The template pools between the two.
"""

from __future__ import annotations

from dataflow import dtypes
from dataflow.primitives.pooling import Pool, PoolWinner
from placement.fusion.kernel import Kernel
from workers.codegen.elements import Elements
from workers.codegen.epilogue import AfterContraction
from workers.codegen.expression import Expression, Given
from workers.codegen.index import Counter, Index
from workers.codegen.scope import Scope, Store


class PoolingEpilogue(AfterContraction):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        _, pool = kernel.find_all(Pool, PoolWinner)[0]
        self.windows: tuple[int, int] = pool.type.shape[1:3]

        result, columns = self.contraction.type, pool.type.shape[3]
        self._column = Counter(columns)
        self._pixel, self._row = (Counter(x.size // columns) for x in (result, pool.type))
        lanes = (Index(((self._column, 1),)),)
        given: dict[int, Expression] = {self._value: Given(result.dtype, "sum", lanes)}
        for number, step in enumerate(kernel.body, len(kernel.inputs)):
            if isinstance(step.primitive, Pool):
                given[number] = Given(result.dtype, "best", lanes)
            elif isinstance(step.primitive, PoolWinner):
                given[number] = Given(dtypes.uint8, "winner", lanes)
        elements = Elements(kernel, given)
        pixel, window = (x.index * columns + self._column.index for x in (self._pixel, self._row))
        self._candidate = elements.at(pool.operands[0], pixel)
        self._stores = [
            Store(f"out{number}", window, elements.at(output, window))
            for number, output in enumerate(kernel.outputs)
        ]
        self.arguments = tuple(elements.arguments)

    def candidate(self, width: int) -> str:
        """Statements that declare `candidate`, given the `sum` at a `pixel` and a `column`."""
        return self._scope(width).assign("candidate", self._candidate)

    def store_window(self, width: int) -> str:
        """Statements that store every output, given `best` and `winner` at `row` and `column`."""
        return self._scope(width).store(self._stores)

    def _scope(self, width: int) -> Scope:
        names = {self._pixel: "pixel", self._row: "row", self._column: "column"}
        return Scope(names, "long", self._column, width, self._helpers)
