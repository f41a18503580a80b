"""How work is divided among a device's work-items."""

from __future__ import annotations

from dataflow.dtypes import as_dtype
from dataflow.support.symbolic.arithmetic import larger, smaller
from placement.fusion.kernel import Kernel
from workers.codegen.scope import Scope
from workers.codegen.source import Argument, Target, c_type, count, index_type

# Waking another core costs about as much as streaming this many elements through one.
_ELEMENTS_WORTH_A_CORE = 1 << 15
# Several work-items a core even out the cores' speeds.
_ITEMS_A_CORE = 4
_GROUP_SIZE = 256


def ceil_div(size: int, part: int) -> int:
    """How many parts of this size cover `size`."""
    return -(-size // part)


def cpu_items(target: Target, elements: int) -> int:
    """How many work-items should share this much work."""
    most = 1 if target.compute_units == 1 else _ITEMS_A_CORE * target.compute_units
    return 1 if most == 1 else larger(smaller(most, elements // _ELEMENTS_WORTH_A_CORE), 1)


def power_of_two(size: int, most: int) -> int:
    """The largest that is above neither. A symbolic size is guarded only by that."""
    power = 1 << (most.bit_length() - 1)
    while power > 1 and power > size:
        power //= 2
    return power


def sharers(threads: int, length: int) -> int:
    """How many of a work-group's items share a length. Each takes about four elements."""
    return min(threads, 1 << max(length // 4, 1).bit_length() - 1)


def group_size(target: Target) -> int:
    """A power of two, with room in local memory for eight reductions of the widest type."""
    most = min(_GROUP_SIZE, target.max_work_group_size, max(target.local_memory // 64, 1))
    return 1 << (most.bit_length() - 1)


def covering(items: int, target: Target) -> tuple[int]:
    """The global size that gives whole work-groups at least this many work-items."""
    return (ceil_div(items, group_size(target)) * group_size(target),)


def counts(kernel: Kernel, target: Target, **values: int) -> tuple[Argument, ...]:
    integer = index_type(kernel, target)
    return tuple(count(name, value, integer) for name, value in values.items())


def outermost_scope(kernel: Kernel, target: Target) -> Scope:
    return Scope({}, c_type(as_dtype(index_type(kernel, target))))
