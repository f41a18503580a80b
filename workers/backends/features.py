"""The vendor-specific paths that a device seems to offer, such as a matrix instruction.

    offered here -> Target.features -> a generator uses one, and lists it in Stage.features
                 -> the backend has it checked before that stage is first built

The check is the graph of that name in `workers/selftest.py`. A feature that fails it is dropped
with a warning, and the kernels are generated again without it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from dataflow.support import switches, system
from workers.backends import vendors
from workers.codegen.contraction import packing
from workers.codegen.source import Target

if TYPE_CHECKING:
    import pyopencl as cl

# Gives the way in which a feature fails on the device, or an empty text.
Check = Callable[[str], str]


def _bfloat16_pairs(device: cl.Device, target: Target) -> Iterator[str]:
    """Intel's driver refuses the assembly, and Intel's processors run it slower than float32."""
    can_build = (target.driver, target.schedule, target.vector_width) == ("pocl", "cpu", 16)
    gains = {"AuthenticAMD", "avx512_bf16"} <= system.processor_traits()
    if can_build and gains and switches.enabled("bfloat16_pairs"):
        yield packing.INSTRUCTION


# Each gives the names of those that a device claims to have, and that are not switched off.
_FINDERS: tuple[Callable[[cl.Device, Target], Iterable[str]], ...] = (
    _bfloat16_pairs,
    vendors.matrix_instructions,
    vendors.shuffles,
)


def offered(device: cl.Device, target: Target) -> Iterator[str]:
    for find in _FINDERS:
        yield from find(device, target)


def without_faulty(target: Target, used: Iterable[str], check: Check, model: str) -> Target:
    """The target less those of the `used` features that fail their check."""
    faults = {name: fault for name in dict.fromkeys(used) if (fault := check(name))}
    for name, fault in faults.items():
        warnings.warn(
            f"{model} failed the check of {name!r}, so it runs the plain kernels, which are "
            f"slower: {fault}",
            stacklevel=2,
        )
    return replace(target, features=tuple(x for x in target.features if x not in faults))
