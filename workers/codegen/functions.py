"""Gives each kernel its OpenCL functions, and remembers them.

A size that is an int is written into the source, which makes the fastest code. A symbolic one is an
argument, and a compiled formula gives its value in each run. The generator may take guards, so such
a kernel can have a few variants.

Some ints are arguments too, so that kernels can share a function: those of several small kernels
that differ only in sizes, which have no speed to lose, and where a slice or a pad begins, for the
steps of an unrolled loop and the parts of a bucket of gradients.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import cachetools

from dataflow.primitives.movement import Pad, Slice
from dataflow.support import switches
from dataflow.support.symbolic.example import Condition, SpecialisationError
from dataflow.support.symbolic.formulas import Formula, compiled
from dataflow.support.symbolic.size import bound, symbol, symbols_in
from placement.fusion.kernel import CONTRACTIONS, Kernel
from workers.codegen.source import (
    Definition,
    Generation,
    Stage,
    SymbolicScalar,
    Target,
    define,
    with_arguments,
)

Stages = list[tuple[Stage, Definition]]

# A kernel with no more elements than this takes about as long as its launch.
_SMALL = 1 << 14
_REMEMBERED = 4096
_VARIANTS_A_KERNEL = 32


@dataclass(frozen=True, eq=False)
class Variant:
    """The stages of a kernel that has symbolic sizes, for those values that pass its guards."""

    stages: Stages
    # For each stage: its global size, and the values of its arguments that are symbolic.
    launches: Formula


class Functions:
    def __init__(
        self, target: Target, generate: Callable[[Kernel, Target], tuple[Stage, ...]]
    ) -> None:
        self._target, self._generate = target, generate
        self._stages = cachetools.LRUCache[Kernel, Stages](_REMEMBERED)
        self._variants = cachetools.LRUCache[Kernel, deque[Variant]](_REMEMBERED)

    def for_plan(self, kernels: Sequence[Kernel]) -> list[Stages]:
        """The stages of each kernel with fixed sizes. Call it once with all that a plan needs."""
        known = {kernel: self._stages.get(kernel) for kernel in kernels}
        found = {kernel: stages for kernel, stages in known.items() if stages}
        families = {kernel: _family(kernel) for kernel in known if kernel not in found}
        small = Counter(family for kernel, family in families.items() if _is_small(kernel))
        for kernel, family in families.items():
            shares = switches.enabled("generic_sizes") and small[family] > 1 and _is_small(kernel)
            found[kernel] = self._stages[kernel] = self._written(kernel, shares)
        return [found[kernel] for kernel in kernels]

    def of(self, kernel: Kernel, sizes: Sequence[int] = ()) -> Stages:
        """Those that it was last given, or else those for its own sizes."""
        if sizes and symbols_in(kernel):
            return self.variant(kernel, sizes).stages
        return self._stages.get(kernel) or self._written(kernel, False)

    def variant(self, kernel: Kernel, sizes: Sequence[int]) -> Variant:
        variants = self._variants.setdefault(kernel, deque(maxlen=_VARIANTS_A_KERNEL))
        for variant in variants:
            if variant.launches(sizes):
                return variant
        variants.append(self._new_variant(kernel, sizes))
        return variants[-1]

    def _new_variant(self, kernel: Kernel, sizes: Sequence[int]) -> Variant:
        """A symbol that the generator needs as an int is fixed, for this kernel alone."""
        fixed: frozenset[int] = frozenset()
        while True:
            given = [size if n in fixed else symbol(n) for n, size in enumerate(sizes)]
            try:
                with Generation(sizes) as generation:
                    stages = self._written(bound(kernel, given), False)
            except SpecialisationError as error:
                fixed |= error.size.symbols
                continue
            conditions = [Condition(symbol(n) - sizes[n], "==") for n in fixed]
            launches = (_launch(stage) for stage, _ in stages)
            return Variant(stages, compiled(launches, [*conditions, *generation.conditions]))

    def _written(self, kernel: Kernel, sizes_vary: bool) -> Stages:
        stages = self._generate(kernel, replace(self._target, sizes_vary=sizes_vary))
        has_offsets = kernel.find(Slice, Pad) and switches.enabled("generic_sizes")
        meanings = None if sizes_vary else ("offset", "limit") if has_offsets else ()
        stages = tuple(with_arguments(kernel, x, self._target, meanings) for x in stages)
        return [(stage, define(kernel, stage)) for stage in stages]


def _launch(stage: Stage) -> tuple[tuple[int, ...], tuple[object, ...]]:
    values = (argument.value for argument in stage.arguments)
    return stage.global_size, tuple(x.size for x in values if isinstance(x, SymbolicScalar))


def _family(kernel: Kernel) -> Hashable:
    steps = tuple((step.primitive.kind, step.operands, step.type.dtype) for step in kernel.body)
    return tuple((type.dtype, type.rank) for type in kernel.inputs), steps, kernel.outputs


def _is_small(kernel: Kernel) -> bool:
    sizes = (type.size for type in (*kernel.inputs, *(step.type for step in kernel.body)))
    return max(sizes) <= _SMALL and not kernel.find(*CONTRACTIONS)
