"""What multiplies fragments: each vendor's matrix instruction, and the plain outer product.

An instruction is c += a @ b for the lanes of one warp. Its layouts are those of the PTX ISA
("Matrix Fragments for mma.m16n8k16"), AMD's CDNA 2 and RDNA 3 ISA guides, and the specification of
cl_intel_subgroup_matrix_multiply_accumulate. All take float16 or bfloat16, and add in float32.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from dataflow.dtypes import DType
from workers.codegen.gpu.layouts import COLUMN, COPY, INNER, LINE, ROW, Layout, along
from workers.codegen.source import Target


@dataclass(frozen=True)
class Instruction:
    """`a` and `b` are [line, inner], and `c` is [row, column]."""

    name: str
    a: Layout
    b: Layout
    c: Layout
    # The maker of the GPUs that have it. Any other device runs a stand-in with the same layouts.
    vendor: str = ""
    template: str = ""  # the C function that wraps it
    # NVIDIA's `cp.async` fills local memory, and its `ldmatrix` reads fragments in either order.
    staged: bool = False
    is_transposed: bool = False

    @property
    def lanes(self) -> int:
        return 1 << len(self.c.items)

    @property
    def depth(self) -> int:
        return self.a.extent(INNER)

    def is_stand_in(self, target: Target) -> bool:
        return self.vendor not in ("", target.vendor)

    def transposed(self) -> Instruction:
        """The same, as c.T += b.T @ a.T."""
        flipped = not self.is_transposed
        return replace(self, a=self.b, b=self.a, c=self.c.transposed(), is_transposed=flipped)


@cache
def outer_product(depth: int = 1) -> Instruction:
    """One work-item's 4 x 4 sums, in any type."""
    operand = Layout((), along(LINE, 1, 4) + along(INNER, 1, depth))
    return Instruction("", operand, operand, Layout((), along(COLUMN, 1, 4) + along(ROW, 1, 4)))


_PAIRS_OF_LINES = along(INNER, 2, 8) + along(LINE, 1, 8)
_MMA = Instruction(
    "nvidia_mma",
    a=Layout(_PAIRS_OF_LINES, along(INNER, 1, 2) + along(LINE, 8, 16) + along(INNER, 8, 16)),
    b=Layout(_PAIRS_OF_LINES, along(INNER, 1, 2) + along(INNER, 8, 16)),
    c=Layout(along(COLUMN, 2, 8) + along(ROW, 1, 8), along(COLUMN, 1, 2) + along(ROW, 8, 16)),
    vendor="nvidia",
    template="matrix_nvidia.cl",
)
_CDNA_OPERAND = Layout(along(LINE, 1, 16) + along(INNER, 4, 16), along(INNER, 1, 4))
_MFMA = Instruction(
    "amd_mfma",
    a=_CDNA_OPERAND,
    b=_CDNA_OPERAND,
    c=Layout(along(COLUMN, 1, 16) + along(ROW, 4, 16), along(ROW, 1, 4)),
    vendor="amd",
    template="matrix_amd.cl",
)
_RDNA_OPERAND = Layout(along(LINE, 1, 16) + along(COPY, 1, 2), along(INNER, 1, 16))
_WMMA = Instruction(
    "amd_wmma",
    a=_RDNA_OPERAND,
    b=_RDNA_OPERAND,
    c=Layout(along(COLUMN, 1, 16) + along(ROW, 1, 2), along(ROW, 2, 16)),
    vendor="amd",
    template="matrix_amd.cl",
)


def _dpas(lanes: int) -> Instruction:
    return Instruction(
        f"intel_dpas{lanes}",
        a=Layout(along(INNER, 16 // lanes, 16), along(INNER, 1, 16 // lanes) + along(LINE, 1, 8)),
        b=Layout(along(LINE, 1, lanes), along(INNER, 1, 16)),
        c=Layout(along(COLUMN, 1, lanes), along(ROW, 1, 8)),
        vendor="intel",
        template="matrix_intel.cl",
    )


# A device takes the first that it has.
MATRIX_INSTRUCTIONS = {
    each.name: each
    for each in (
        replace(_MMA, name="nvidia_mma_staged", staged=True),
        _MMA,
        _MFMA,
        _WMMA,
        _dpas(8),
        _dpas(16),
    )
}


def matrix_instructions(target: Target, *operands: DType) -> list[Instruction]:
    """Those of the target's that take these operands."""
    if len(set(operands)) > 1 or not operands[0].is_half:
        return []
    return [each for name, each in MATRIX_INSTRUCTIONS.items() if name in target.features]
