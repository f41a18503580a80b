"""What a function's machine code may not be worse than.

The bounds are a little past the worst that these versions of the compilers give. Tighten one when
the kernels improve.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.gpu_compile.listings import Usage


@dataclass(frozen=True)
class Bound:
    registers: int
    multiply_adds: float = 0
    spills: int = 0


OTHER = "other"
# For each GPU, by the kind of function.
BOUNDS = {
    "nvidia": {
        "64 sums": Bound(184, 0.72),
        "64 sums, long": Bound(168, 0.64),
        "32 sums": Bound(128, 0.56),
        "16 sums": Bound(88, 0.36),
        "16 sums, long": Bound(88, 0.58),
        OTHER: Bound(64),
    },
    # Its multiply-adds come two to an instruction, so their share is lower.
    "amd-cdna": {
        "64 sums": Bound(156, 0.45),
        "64 sums, long": Bound(148, 0.28),
        "32 sums": Bound(104, 0.31),
        "16 sums": Bound(84, 0.17),
        "16 sums, long": Bound(72, 0.27),
        OTHER: Bound(64),
    },
    "amd-rdna": {
        "64 sums": Bound(152, 0.63),
        "64 sums, long": Bound(148, 0.41),
        "32 sums": Bound(112, 0.50),
        "16 sums": Bound(88, 0.30),
        OTHER: Bound(64),
    },
    # A work-item has 128 registers in a thread of eight, and 64 in one of sixteen.
    "intel": {
        "64 sums": Bound(128, 0.73, spills=128),
        "32 sums": Bound(128, 0.42),
        "16 sums": Bound(128, 0.26),
        "16 sums, long": Bound(128, 0.41),
        OTHER: Bound(64),
    },
}
# AMD's frames begin with a few bytes of padding.
_PADDING = 16


def kind_of(source: str) -> str:
    """A tiled product is known by the sums that each work-item keeps."""
    if not (sums := _sums(source)):
        return OTHER
    return f"{sums} sums" + ", long" * _is_long(source)


def known_stack(source: str) -> int:
    """The bytes of the arrays that a tiled product is known to keep on the stack.

    They are a long sum's totals, a ragged product's results, and the table of regions of a strided
    convolution's gradient. Any other function must have none.
    """
    if not (tile := 4 * _sums(source)):
        return 0
    is_ragged, has_regions = "scalar results[" in source, bool(re.search("BANDS_X = [2-9]", source))
    nbytes = tile * (_is_long(source) + is_ragged) + 80 * has_regions
    return nbytes and nbytes + _PADDING


def faults(gpu: str, local_memory: int, source: str, usage: Usage) -> Iterator[str]:
    if (bound := BOUNDS[gpu].get(kind := kind_of(source))) is None:
        yield f"no bound is stated for {kind!r}"
        return
    for what, used, most in (
        ("registers", usage.registers, bound.registers),
        ("bytes of stack", usage.stack, known_stack(source)),
        ("bytes spilled", usage.spills, bound.spills),
        ("bytes of local memory", usage.local_memory, local_memory),
    ):
        if used > most:
            yield f"{used} {what}, past {most}"
    if usage.multiply_adds < bound.multiply_adds:
        share, least = usage.multiply_adds, bound.multiply_adds
        yield f"multiply-adds are {share:.1%} of its main loop, under {least:.0%}"


def _sums(source: str) -> int:
    quads = re.search(r"QUADS_X = (\d+), QUADS_Y = (\d+)", source)
    return 16 * int(quads[1]) * int(quads[2]) if quads else 0


def _is_long(source: str) -> bool:
    return "volatile vec4 totals[" in source
