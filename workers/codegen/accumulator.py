"""The C that combines values, for the templates of reductions."""

from __future__ import annotations

from dataflow.dtypes import DType
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive
from dataflow.primitives.reduction import ArgReduce, Reduce, identity_of
from workers.codegen import arithmetic
from workers.codegen.source import render

# A plain sum of this many equal floats is off by less than one part in a million.
BLOCK = 64


class Accumulator:
    """`number` tells its C variables from those of the kernel's other reductions."""

    def __init__(
        self, primitive: Primitive, dtype: DType, number: int, helpers: dict[str, None]
    ) -> None:
        if isinstance(primitive, Reduce):
            self._combine = primitive.combine
        else:
            assert isinstance(primitive, ArgReduce)
            self._combine = each.maximum if primitive.largest else each.minimum
        self._dtype, self._helpers = dtype, helpers
        self.compensated = self._combine is each.add and dtype.is_floating
        self.value, self.block, self.total, self.error, self.rest, self.result = (
            f"{name}{number}" for name in ("value", "block", "total", "error", "rest", "result")
        )

    def type(self, width: int = 1) -> str:
        return arithmetic.register_type(self._dtype, width)

    def identity(self, width: int = 1) -> str:
        value = arithmetic.literal(identity_of(self._combine, self._dtype), self._dtype)
        return arithmetic.splat(value, self._dtype, width)

    def combine(self, a: str, b: str, width: int = 1) -> str:
        return arithmetic.apply(self._combine, (a, b), self._dtype, width, self._helpers)

    def only(self, mask: str, width: int) -> str:
        """Its value in the lanes of the mask, and in the others what changes nothing."""
        operands = mask, self.value, self.identity(width)
        return arithmetic.apply(each.Select(), operands, self._dtype, width, self._helpers)

    def lane(self, scalar: str) -> str:
        """A scalar as a vector's lane, or the reverse."""
        return f"-{scalar}" if self._dtype.is_bool else scalar

    def collect(self, width: int = 1, index: str = "") -> str:
        """The statement that adds its block to its total. `index` follows each array's name."""
        total, error, block = (name + index for name in (self.total, self.error, self.block))
        if not self.compensated:
            return f"{total} = {self.combine(total, block, width)};"
        self._helpers[render("compensated.cl", type=self.type(width))] = None
        return f"add_compensated_{self.type(width)}(&{total}, &{error}, {block});"

    def across_lanes(self, width: int) -> str:
        """The statements that declare its result, from a vector of totals."""
        lines, whole = [], self.total
        while width > 2:
            width //= 2
            halves = self.combine(f"{whole}.lo", f"{whole}.hi", width)
            whole = f"{self.total}_{width}"
            lines.append(f"const {self.type(width)} {whole} = {halves};")
        last = self.combine(f"{whole}.s0", f"{whole}.s1") if width > 1 else whole
        return "\n".join((*lines, f"const {self.type()} {self.result} = {last};"))
