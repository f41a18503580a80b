"""How a CPU's register tile gets its operands, whatever their types in memory.

A tile takes one step of its sums at a time, and a packed step has the sums' own type:

    float32, float64, integers   one term, as it is
    float16, bfloat16            one term, widened to float32 as it is packed
    bfloat16 with `vdpbf16ps`    the bits of two terms, the earlier in the low half

So loops, panels and transposes are the same for all, and only loads and the multiply-add differ.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from dataflow import dtypes
from dataflow.dtypes import DType
from workers.codegen import arithmetic
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage, Target, render

# The features of a Target that multiply pairs. The stand-in is plain OpenCL C, for tests.
INSTRUCTION, STAND_IN = "vdpbf16ps", "vdpbf16ps stand-in"


@dataclass(frozen=True)
class Packing:
    """Each `pointer` is C for an address in global memory, of an element of that `dtype`."""

    is_floating: bool = True
    feature: str = ""  # the one that multiplies pairs, if terms are paired
    lanes: int = 16  # of the vectors that it multiplies

    @staticmethod
    def of(target: Target, a: DType, b: DType) -> Packing:
        if a is b is dtypes.bfloat16:
            for feature in (INSTRUCTION, STAND_IN):
                if feature in target.features:
                    return Packing(True, feature, max(target.vector_width, 2))
        return Packing(a.is_floating)

    @property
    def terms(self) -> int:
        """In one step."""
        return 2 if self.feature else 1

    def steps(self, terms: int) -> int:
        """Both operands must pad an odd last term with zero: the other's padding may be NaN."""
        return ceil_div(terms, self.terms)

    @property
    def helpers(self) -> tuple[str, ...]:
        if not self.feature:
            return ()
        return (render("cpu_dot_pairs.cl", n=self.lanes, is_native=self.feature == INSTRUCTION),)

    def used_by(self, stage: Stage) -> Stage:
        """The stage, with what its calls of `multiply_add` need."""
        features = (*stage.features, self.feature) if self.feature else stage.features
        return replace(stage, helpers=stage.helpers + self.helpers, features=features)

    def multiply_add(self, x: str, y: str, total: str) -> str:
        """For vectors only: C would promote narrow scalars to a signed type."""
        if self.feature:
            return f"dot_pairs{self.lanes}({x}, {y}, {total})"
        return f"fma({x}, {y}, {total})" if self.is_floating else f"({x} * {y} + {total})"

    def along(self, dtype: DType, pointer: str, count: int) -> str:
        """A vector of `count` whole steps, whose terms are neighbours in memory."""
        if not self.feature:
            return widened(dtype, pointer, count)
        if count == 16:
            halves = (f"as_float8(vload16({half}, {pointer}))" for half in (0, 1))
            return f"(float16)({', '.join(halves)})"
        return f"as_float{_suffix(count)}(vload{2 * count}(0, {pointer}))"

    def across(
        self, dtype: DType, pointer: str, following: str | None, count: int, where: str = ""
    ) -> str:
        """A vector of one step of `count` neighbouring sums.

        The second terms of pairs are at `following`. They are zero, and are not read, if that is
        None or the C condition `where` is false.
        """
        if not self.feature:
            return widened(dtype, pointer, count)
        n = _suffix(count)

        def bits(address: str) -> str:
            return f"convert_uint{n}({widened(dtypes.uint16, address, count)})"

        if following is None:
            return f"as_float{n}({bits(pointer)})"
        high = f"{bits(following)} << 16"
        if where:
            high = f"({bits(f'{where} ? {following} : {pointer}')} << 16 & ({where} ? ~0u : 0u))"
        return f"as_float{n}({bits(pointer)} | {high})"

    def of_floats(self, even: str, odd: str, count: int) -> str:
        """A vector of pairs, rounded from vectors of their first and second terms."""
        assert self.feature
        n = _suffix(count)
        low, high = (f"as_uint{n}(round_bfloat{n}({x}))" for x in (even, odd))
        return f"as_float{n}({low} >> 16 | {high})"


def widened(dtype: DType, pointer: str, count: int) -> str:
    """C for `count` neighbours in global memory, in float32 if they are of half precision."""
    if dtype.is_half:
        return arithmetic.load(f"({pointer})", "0", dtype, count)
    return f"vload{count}(0, {pointer})" if count > 1 else f"*({pointer})"


@dataclass(frozen=True)
class Operand:
    """One operand of a contraction, as its template sees it."""

    packing: Packing
    dtype: DType

    @property
    def element(self) -> str:
        """Its elements' C type, given that `scalar` is that of the sums."""
        return "ushort" if self.dtype.is_half else "scalar"

    @property
    def cache_line(self) -> str:
        """C for how many of them a cache line holds."""
        return "2 * CACHE_LINE" if self.dtype.is_half else "CACHE_LINE"

    @property
    def is_widened(self) -> bool:
        return self.dtype.is_half and self.packing.terms == 1

    def load(self, pointer: str, count: int = 1) -> str:
        """Single terms, whatever the packing."""
        return widened(self.dtype, pointer, count)

    def along(self, pointer: str, count: int) -> str:
        return self.packing.along(self.dtype, pointer, count)

    def across(self, pointer: str, count: int, apart: str = "1", where: str = "") -> str:
        """A pair's second term lies `apart` elements after its first."""
        return self.packing.across(self.dtype, pointer, f"{pointer} + {apart}", count, where)


def _suffix(count: int) -> str:
    return str(count) if count > 1 else ""
