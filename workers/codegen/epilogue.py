"""The elementwise work that follows a matrix product or a convolution in the same kernel.

    epilogue = Epilogue(kernel)
    a, b = (f"in{number}" for number in epilogue.operands)
    body = ... epilogue.store("sum[2]", "row + 2", "column", width=16) ...
    Stage(..., arguments=(*mine, *epilogue.arguments), helpers=epilogue.helpers)

An output shares a buffer with an input in one case only: a kernel that just adds a tensor to a
matrix product may overwrite that tensor. So a product's templates store each element once, where a
convolution's may store some twice.
"""

from __future__ import annotations

from placement.fusion.kernel import CONTRACTIONS, Kernel
from workers.codegen.elements import Elements
from workers.codegen.expression import Given
from workers.codegen.index import Counter, Index
from workers.codegen.scope import Scope, Store
from workers.codegen.source import Argument, c_type


class AfterContraction:
    """What any epilogue tells the contraction's generator."""

    # Scalar constants. Their names are `constantN` and `startN`.
    arguments: tuple[Argument, ...]

    def __init__(self, kernel: Kernel) -> None:
        found = kernel.find(*CONTRACTIONS)
        assert found is not None
        # The instruction gives its primitive, and the type of its result.
        self._value, self.contraction = found
        # The inputs that hold its operands, and the shapes in which it reads them.
        self.operands = tuple(map(kernel.behind_reshapes, self.contraction.operands))
        self.operand_types = tuple(kernel.type_of(x) for x in self.contraction.operands)
        self._helpers: dict[str, None] = {}

    @property
    def helpers(self) -> tuple[str, ...]:
        """The functions that the C calls. Read it once all the C has been written."""
        return tuple(self._helpers)


class Epilogue(AfterContraction):
    """Sees the contraction's result as a matrix: all its leading axes by its last axis."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        result = self.contraction.type
        self._row, self._column = (
            Counter(result.size // result.shape[-1]),
            Counter(result.shape[-1]),
        )
        offset = self._row.index * self._column.size + self._column.index
        accumulator = Given(result.dtype, "result", (Index(((self._column, 1),)),))
        elements = Elements(kernel, {self._value: accumulator})
        self._stores = [
            Store(f"out{number}", offset, elements.at(output, offset))
            for number, output in enumerate(kernel.outputs)
        ]
        self.arguments = tuple(elements.arguments)

    def store(self, accumulator: str, row: str, column: str, width: int = 1) -> str:
        """A C block that finishes `width` (1, 2, 4, 8 or 16) elements and stores every output.

        The three strings are C expressions, each evaluated once. `accumulator` has the result's
        type, as a vector of columns `column` to `column + width - 1`, which must all exist. The
        block declares `result`, `result_row` and `result_column`, so they may not use those names.
        """
        names = {self._row: "result_row", self._column: "result_column"}
        scope = Scope(names, "long", self._column, width, self._helpers)
        return (
            f"{{\nconst {c_type(self.contraction.type.dtype, width)} result = {accumulator};\n"
            f"const long result_row = {row}, result_column = {column};\n"
            f"{scope.store(self._stores)}\n}}"
        )
