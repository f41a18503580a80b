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
from typing import NamedTuple, cast

import cachetools
import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.primitives.movement import Pad, Slice, Transpose
from dataflow.primitives.sources import Constant
from dataflow.support import switches
from dataflow.support.symbolic.example import Condition, Example, SpecialisationError
from dataflow.support.symbolic.size import bound, hold, symbol
from placement.fusion.kernel import CONTRACTIONS, Kernel
from workers.codegen.elements import scalar_of
from workers.codegen.source import (
    Argument,
    Definition,
    Generation,
    Stage,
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
    conditions: Sequence[Condition]


class _Written(NamedTuple):
    stages: Stages
    # The guards that the generator took, if the kernel has symbolic sizes.
    conditions: Sequence[Condition] = ()

    @property
    def main_function(self) -> str:
        return max((definition for _, definition in self.stages), key=lambda x: len(x.text)).name


class Functions:
    def __init__(
        self, target: Target, generate: Callable[[Kernel, Target], tuple[Stage, ...]]
    ) -> None:
        self._target, self._generate = target, generate
        self._stages = cachetools.LRUCache[Kernel, Stages](_REMEMBERED)
        self._variants = cachetools.LRUCache[Kernel, deque[Variant]](_REMEMBERED)
        # For each family of large kernels, the functions that they have shared so far.
        self._shared = cachetools.LRUCache[Hashable, set[str]](_REMEMBERED)

    def for_plan(self, kernels: Sequence[Kernel]) -> list[Stages]:
        """The stages of each kernel with fixed sizes. Call it once with all that a plan needs."""
        found = {kernel: self._stages.get(kernel, []) for kernel in kernels}
        if missing := [kernel for kernel, stages in found.items() if not stages]:
            small = set(filter(_is_small, missing))
            for kernel, written in self._chosen(missing, small, self._is_costly(found), ()).items():
                found[kernel] = self._stages[kernel] = written.stages
        return [found[kernel] for kernel in kernels]

    def of(self, kernel: Kernel, sizes: Sequence[int] = ()) -> Stages:
        """Those that it was last given, or else those for its own sizes."""
        if sizes and kernel.is_symbolic:
            return self.variants([kernel], sizes)[0].stages
        return self._stages.get(kernel) or self._written(kernel, False)

    def variants(self, kernels: Sequence[Kernel], sizes: Sequence[int]) -> list[Variant]:
        """For each kernel with symbolic sizes, one that serves these values of them."""
        known = {x: self._variants.setdefault(x, deque(maxlen=_VARIANTS_A_KERNEL)) for x in kernels}
        with Example(sizes):
            found = {x: next((y for y in known[x] if hold(y.conditions)), None) for x in known}
        missing = [kernel for kernel, variant in found.items() if variant is None]
        for kernel, written in self._chosen(missing, set(), self._is_costly(known), sizes).items():
            found[kernel] = variant = Variant(*written)
            known[kernel].append(variant)
        return cast(list[Variant], [found[kernel] for kernel in kernels])

    def _is_costly(self, kernels: Iterable[Kernel]) -> bool:
        products = sum(kernel.find(*CONTRACTIONS) is not None for kernel in kernels)
        return self._target.schedule == "cpu" and products >= _MANY_PRODUCTS

    def _chosen(
        self, kernels: Sequence[Kernel], small: set[Kernel], is_costly: bool, sizes: Sequence[int]
    ) -> dict[Kernel, _Written]:
        """A function for any sizes, for those that can share one, and for the rest their own."""
        able = [x for x in kernels if x in small or not x.find(Transpose)]
        families = {x: (_family(x), x in small) for x in able if switches.enabled("generic_sizes")}
        members = Counter(family for x, family in families.items() if is_costly or x in small)
        likely = [
            x for x, family in families.items() if members[family] > 1 or family in self._shared
        ]
        general = self._stored(likely, True, sizes)
        # A family's functions may still differ, as by a transposed operand.
        users = Counter(written.main_function for written in general.values() if is_costly)
        shared = {}
        for kernel, written in general.items():
            name, family = written.main_function, families[kernel]
            if kernel not in small and users[name] > 1:
                self._shared.setdefault(family, set()).add(name)
            if kernel in small or name in self._shared.get(family, ()):
                shared[kernel] = written
        return shared | self._stored([x for x in kernels if x not in shared], False, sizes)

    def _stored(
        self, kernels: Sequence[Kernel], sizes_vary: bool, sizes: Sequence[int]
    ) -> dict[Kernel, _Written]:
        """Constants are only arguments, so kernels that differ in no more are written once."""

        def write(kernel: Kernel) -> _Written:
            if sizes:
                return self._with_symbols(kernel, sizes_vary, sizes)
            return _Written(self._written(kernel, sizes_vary))

        blanks = {kernel: _without_constants(kernel) for kernel in kernels}
        facts = self._target, sizes_vary, sizes
        written = stored_source(dict.fromkeys(blanks.values()), facts, write)
        return {kernel: _with_constants(written[blank], kernel) for kernel, blank in blanks.items()}

    def _with_symbols(self, kernel: Kernel, sizes_vary: bool, sizes: Sequence[int]) -> _Written:
        """A symbol that the generator needs as an int is fixed, for this kernel alone."""
        fixed: frozenset[int] = frozenset()
        while True:
            given = [size if n in fixed else symbol(n) for n, size in enumerate(sizes)]
            try:
                with Generation(sizes) as generation:
                    stages = self._written(bound(kernel, given), sizes_vary)
            except SpecialisationError as error:
                fixed |= error.size.symbols
                continue
            conditions = [Condition(symbol(n) - sizes[n], "==") for n in fixed]
            return _Written(stages, [*conditions, *generation.conditions])

    def _written(self, kernel: Kernel, sizes_vary: bool) -> Stages:
        stages = self._generate(kernel, replace(self._target, sizes_vary=sizes_vary))
        has_offsets = kernel.find(Slice, Pad) and switches.enabled("generic_sizes")
        meanings = None if sizes_vary else ("offset", "limit") if has_offsets else ()
        stages = tuple(with_arguments(kernel, x, self._target, meanings) for x in stages)
        return [(stage, define(kernel, stage)) for stage in stages]


def _without_constants(kernel: Kernel) -> Kernel:
    body = (
        replace(x, primitive=_zero(x.type)) if isinstance(x.primitive, Constant) else x
        for x in kernel.body
    )
    return replace(kernel, body=tuple(body))


@cache
def _zero(type: TensorType) -> Constant:
    return Constant(np.zeros(type.shape, type.dtype.dtype))


def _with_constants(written: _Written, kernel: Kernel) -> _Written:
    def given(argument: Argument) -> Argument:
        if argument.constant is None:
            return argument
        step = kernel.body[argument.constant - len(kernel.inputs)]
        return replace(argument, value=scalar_of(step.primitive.evaluate()))

    stages = [(replace(x, arguments=tuple(map(given, x.arguments))), y) for x, y in written.stages]
    return written._replace(stages=stages)


def _family(kernel: Kernel) -> Hashable:
    steps = tuple((step.primitive.kind, step.operands, step.type.dtype) for step in kernel.body)
    return tuple((type.dtype, type.rank) for type in kernel.inputs), steps, kernel.outputs


def _is_small(kernel: Kernel) -> bool:
    sizes = (type.size for type in (*kernel.inputs, *(step.type for step in kernel.body)))
    return max(sizes) <= _SMALL and not kernel.find(*CONTRACTIONS)
