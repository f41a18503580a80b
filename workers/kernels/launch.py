"""How work is divided among a device's work-items."""

from __future__ import annotations

import numpy as np

from dataflow.dtypes import as_dtype
from placement.kernel import Kernel
from workers.kernels.scope import Scope
from workers.kernels.source import Argument, Target, c_type, index_type

# Waking another core costs about as much as streaming this many elements through one.
_ELEMENTS_WORTH_A_CORE = 1 << 15
# Several work-items a core even out the cores' speeds.
_ITEMS_A_CORE = 4
_GROUP_SIZE = 256


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cpu_items(target: Target, elements: int) -> int:
    """How many work-items should share this much work."""
    most = 1 if target.compute_units == 1 else _ITEMS_A_CORE * target.compute_units
    return max(min(most, elements // _ELEMENTS_WORTH_A_CORE), 1)


def group_size(target: Target) -> int:
    """A power of two, with room in local memory for a value and a position each."""
    most = min(_GROUP_SIZE, target.max_work_group_size, max(target.local_memory // 16, 1))
    return 1 << (most.bit_length() - 1)


def covering(count: int, target: Target) -> tuple[int]:
    """The global size that gives whole work-groups at least this many work-items."""
    return (ceil_div(count, group_size(target)) * group_size(target),)


def counts(kernel: Kernel, target: Target, **values: int) -> tuple[Argument, ...]:
    integer = _integer(kernel, target)
    return tuple(Argument(name, integer(value)) for name, value in values.items())


def outermost_scope(kernel: Kernel, target: Target) -> Scope:
    return Scope({}, c_type(as_dtype(_integer(kernel, target))))


def _integer(kernel: Kernel, target: Target) -> type[np.int32 | np.int64]:
    return np.int64 if target.schedule == "cpu" else index_type(kernel)
