"""Chooses, for each kernel, between a function made for its sizes and one that takes any.

Sizes in the source make the fastest code, so every kernel starts that way. A family is the kernels
that differ only in sizes and offsets. Once plan after plan has needed new functions for one, its
later members take their sizes as arguments, and further shapes compile next to nothing. So do
several small members of one plan, which have no speed to lose. Where a slice or a pad begins is
always an argument, for the steps of an unrolled loop and the parts of a bucket of gradients.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import cachetools

from dataflow.primitives.movement import Pad, Slice
from dataflow.support import switches
from placement.fusion.kernel import CONTRACTIONS, Kernel
from workers.codegen.source import Definition, Stage, Target, define, with_sizes_as_arguments

Stages = list[tuple[Stage, Definition]]

# Training, evaluation and a short last batch each keep functions of their own.
_PLANS_WITH_FIXED_SIZES = 3
# A kernel with no more elements than this takes about as long as its launch.
_SMALL = 1 << 14
_REMEMBERED = 4096


class Variants:
    def __init__(
        self, target: Target, generate: Callable[[Kernel, Target], tuple[Stage, ...]]
    ) -> None:
        self._target, self._generate = target, generate
        self._stages = cachetools.LRUCache[Kernel, Stages](_REMEMBERED)
        self._names = cachetools.LRUCache[str, bool](_REMEMBERED)
        # For each family, how many plans have needed a new function.
        self._misses = cachetools.LRUCache[Hashable, int](_REMEMBERED)

    def for_plan(self, kernels: Sequence[Kernel]) -> list[Stages]:
        """The stages of each kernel. Call it once with all that a plan needs."""
        known = {kernel: self._stages.get(kernel) for kernel in kernels}
        found = {kernel: stages for kernel, stages in known.items() if stages}
        families = {kernel: _family(kernel) for kernel in known if kernel not in found}
        small = Counter(family for kernel, family in families.items() if _is_small(kernel))
        missed = set()
        for kernel, family in families.items():
            varies = switches.enabled("generic_sizes") and (
                self._misses.get(family, 0) >= _PLANS_WITH_FIXED_SIZES
                or (small[family] > 1 and _is_small(kernel))
            )
            found[kernel] = self._stages[kernel] = self._written(kernel, varies)
            for _, definition in found[kernel]:
                if definition.name not in self._names:
                    missed.add(family)
                self._names[definition.name] = True
        self._misses.update({family: self._misses.get(family, 0) + 1 for family in missed})
        return [found[kernel] for kernel in kernels]

    def of(self, kernel: Kernel) -> Stages:
        """Those that it was last given, or else those for its own sizes."""
        return self._stages.get(kernel) or self._written(kernel, False)

    def _written(self, kernel: Kernel, sizes_vary: bool) -> Stages:
        stages = self._generate(kernel, replace(self._target, sizes_vary=sizes_vary))
        if sizes_vary or (kernel.find(Slice, Pad) and switches.enabled("generic_sizes")):
            meanings = None if sizes_vary else ("offset", "limit")
            stages = tuple(
                with_sizes_as_arguments(kernel, x, self._target, meanings) for x in stages
            )
        return [(stage, define(kernel, stage)) for stage in stages]


def _family(kernel: Kernel) -> Hashable:
    steps = tuple((step.primitive.kind, step.operands, step.type.dtype) for step in kernel.body)
    return tuple((type.dtype, type.rank) for type in kernel.inputs), steps, kernel.outputs


def _is_small(kernel: Kernel) -> bool:
    sizes = (type.size for type in (*kernel.inputs, *(step.type for step in kernel.body)))
    return max(sizes) <= _SMALL and not kernel.find(*CONTRACTIONS)
