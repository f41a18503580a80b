"""Reads what a function uses, and what its main loop does, from each compiler's output."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Usage:
    """Registers are 32-bit ones of a work-item. The sizes are bytes."""

    registers: int
    stack: int  # of a work-item
    spills: int
    local_memory: int  # of a work-group
    # The share of the main loop's instructions that are float32 multiply-adds.
    multiply_adds: float
    # How many times each one is written.
    matrix_instructions: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Syntax:
    """Patterns for a line of assembly, without its comment."""

    comment: str
    instruction: str
    branch: str
    multiply_add: str
    matrix_instruction: str


SASS = Syntax("//", r"\s+/\*[0-9a-f]{4,}\*/", r"\bBRA\b", r"\bFFMA\b", r"\bHMMA[\w.]*")
AMDGCN = Syntax(
    ";", r"\s+[a-z]", r"\bs_c?branch", r"\bv_(pk_|dual_)?fmac?_f32", r"\bv_[mw][fm]ma\w*"
)
XE = Syntax(
    "//",
    r".*\(\d+\|M\d+\)|.*\b(jmpi|sync)\b",
    r"\b(jmpi|goto|while)\b",
    r"\bmad\b.*:f\b",
    r"\bdpas[\w.]*",
)
_LABEL = re.compile(r"([\w.$]+):")


def nvidia(ptxas_log: str, assembly: str) -> Usage:
    return Usage(
        _number(r"Used (\d+) registers", ptxas_log),
        _number(r"(\d+) bytes stack frame", ptxas_log),
        _number(r"(\d+) bytes spill stores", ptxas_log),
        _number(r"(\d+) bytes smem", ptxas_log, absent=0),
        multiply_add_share(assembly, SASS),
        matrix_instructions(assembly, SASS),
    )


def amd(assembly: str) -> Usage:
    return Usage(
        _number(r"\.vgpr_count: +(\d+)", assembly),
        _number(r"\.private_segment_fixed_size: +(\d+)", assembly),
        4 * _number(r"\.vgpr_spill_count: +(\d+)", assembly),
        _number(r"\.group_segment_fixed_size: +(\d+)", assembly),
        multiply_add_share(assembly, AMDGCN),
        matrix_instructions(assembly, AMDGCN),
    )


def intel(patch_list: str, assembly: str) -> Usage:
    """A thread's registers, of 32 bytes each, are divided among the work-items that it runs."""
    items = _number(r"LargestCompiledSIMDSize = (\d+)", patch_list)
    return Usage(
        _number(r"numGRF=(\d+)", assembly) * 8 // items,
        _number(r"PerThreadPrivateMemorySize ?= (\d+)", patch_list, absent=0),
        _number(r"\.spill size (\d+)", assembly, absent=0) // items,
        _number(r"TotalInlineLocalMemorySize = (\d+)", patch_list, absent=0),
        multiply_add_share(assembly, XE),
        matrix_instructions(assembly, XE),
    )


def matrix_instructions(assembly: str, syntax: Syntax) -> dict[str, int]:
    code = (line.partition(syntax.comment)[0] for line in assembly.splitlines())
    return dict(Counter(x for line in code for x in re.findall(syntax.matrix_instruction, line)))


def multiply_add_share(assembly: str, syntax: Syntax) -> float:
    """The main loop is the shortest with over half as many multiply-adds as any loop has."""
    is_multiply_add: list[bool] = []
    labels: dict[str, int] = {}
    # A loop runs from a label to the last branch back to it.
    ends: dict[int, int] = {}
    for line in assembly.splitlines():
        code = line.partition(syntax.comment)[0]
        if label := _LABEL.match(code):
            labels[label[1]] = len(is_multiply_add)
        elif re.match(syntax.instruction, code):
            is_multiply_add.append(bool(re.search(syntax.multiply_add, code)))
            if re.search(syntax.branch, code):
                for name in labels.keys() & re.findall(r"[\w.$]+", code):
                    ends[labels[name]] = len(is_multiply_add)
    loops = [is_multiply_add[start:end] for start, end in ends.items()]
    most = max(map(sum, loops), default=0)
    main = min((loop for loop in loops if 2 * sum(loop) > most), key=len, default=[False])
    return sum(main) / len(main)


def _number(pattern: str, text: str, absent: int | None = None) -> int:
    if found := re.search(pattern, text):
        return int(found[1])
    if absent is None:
        raise ValueError(f"The compiler's output has nothing like {pattern!r}.")
    return absent
