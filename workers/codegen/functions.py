"""Gives each kernel its OpenCL functions, and remembers them.

A size that is an int is written into the source, which makes the fastest code. A symbolic one is an
argument, and a compiled formula gives its value in each run. The generator may take guards, so such
a kernel can have a few variants.

Some ints are arguments too, so that kernels can share a function: those of several small kernels
that differ only in sizes, which have no speed to lose, and where a slice or a pad begins, for the
steps of an unrolled loop and the parts of a bucket of gradients. In a plan with very many unlike
products, such as a ResNet's, large kernels share too: on a CPU that costs about 2% of a step, and
halves the time to compile.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import cachetools
import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.primitives.movement import Pad, Slice, Transpose
from dataflow.primitives.sources import Constant
from dataflow.support import switches
from dataflow.support.symbolic.example import Condition, SpecialisationError
from dataflow.support.symbolic.formulas import Formula, compiled
from dataflow.support.symbolic.size import bound, symbol, symbols_in
from placement.fusion.kernel import CONTRACTIONS, Kernel
from workers.codegen.elements import scalar_of
from workers.codegen.source import (
    Argument,
    Definition,
    Generation,
    Stage,
    SymbolicScalar,
    Target,
    define,
    with_arguments,
)
from workers.codegen.stored_source import stored_source

Stages = list[tuple[Stage, Definition]]

# A kernel with no more elements than this takes about as long as its launch.
_SMALL = 1 << 14
# From here on, compiling takes over ten seconds of a core. DistilBERT has fewer.
_MANY_PRODUCTS = 40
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
        if missing := [kernel for kernel in known if kernel not in found]:
            found |= self._chosen(missing, is_costly=self._is_costly(known))
            self._stages.update((kernel, found[kernel]) for kernel in missing)
        return [found[kernel] for kernel in kernels]

    def _is_costly(self, kernels: Iterable[Kernel]) -> bool:
        products = sum(kernel.find(*CONTRACTIONS) is not None for kernel in kernels)
        return self._target.schedule == "cpu" and products >= _MANY_PRODUCTS

    def _chosen(self, kernels: Sequence[Kernel], is_costly: bool) -> dict[Kernel, Stages]:
        small = set(filter(_is_small, kernels))
        able = (x for x in kernels if x in small or (is_costly and not x.find(Transpose)))
        families = {x: (_family(x), x in small) for x in able if switches.enabled("generic_sizes")}
        sizes = Counter(families.values())
        general = self._stored([x for x, family in families.items() if sizes[family] > 1], True)
        # A family's functions may still differ, as by a transposed operand.
        users = Counter(_main_function(stages) for stages in general.values())
        shared = {x: y for x, y in general.items() if x in small or users[_main_function(y)] > 1}
        return shared | self._stored([x for x in kernels if x not in shared], False)

    def _stored(self, kernels: Sequence[Kernel], sizes_vary: bool) -> dict[Kernel, Stages]:
        """Constants are only arguments, so kernels that differ in no more are written once."""
        blanks = {kernel: _without_constants(kernel) for kernel in kernels}
        distinct, facts = dict.fromkeys(blanks.values()), (self._target, sizes_vary)
        written = stored_source(distinct, facts, lambda kernel: self._written(kernel, sizes_vary))
        return {
            kernel: [(_with_constants(stage, kernel), text) for stage, text in written[blank]]
            for kernel, blank in blanks.items()
        }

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


def _without_constants(kernel: Kernel) -> Kernel:
    body = (
        replace(x, primitive=_zero(x.type)) if isinstance(x.primitive, Constant) else x
        for x in kernel.body
    )
    return replace(kernel, body=tuple(body))


@cache
def _zero(type: TensorType) -> Constant:
    return Constant(np.zeros(type.shape, type.dtype.dtype))


def _with_constants(stage: Stage, kernel: Kernel) -> Stage:
    def given(argument: Argument) -> Argument:
        if argument.constant is None:
            return argument
        step = kernel.body[argument.constant - len(kernel.inputs)]
        return replace(argument, value=scalar_of(step.primitive.evaluate()))

    return replace(stage, arguments=tuple(map(given, stage.arguments)))


def _main_function(stages: Stages) -> str:
    return max((definition for _, definition in stages), key=lambda x: len(x.text)).name


def _family(kernel: Kernel) -> Hashable:
    steps = tuple((step.primitive.kind, step.operands, step.type.dtype) for step in kernel.body)
    return tuple((type.dtype, type.rank) for type in kernel.inputs), steps, kernel.outputs


def _is_small(kernel: Kernel) -> bool:
    sizes = (type.size for type in (*kernel.inputs, *(step.type for step in kernel.body)))
    return max(sizes) <= _SMALL and not kernel.find(*CONTRACTIONS)
