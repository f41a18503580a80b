"""OpenCL launches whose sizes differ from run to run.

The calls of one kernel, as in a model's equal layers, share a formula and a global size. A new size
then costs each distinct kernel some arithmetic, and each call the arguments that have changed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any, TypeAlias

import cachetools

from placement.fusion.kernel import Kernel
from workers.backends.base import Call
from workers.backends.pyopencl_internals import scalar_setter
from workers.codegen.functions import Stages, Variant
from workers.codegen.source import Definition, Stage, SymbolicScalar

# A function with its arguments set, its global size and its local size.
Bound: TypeAlias = tuple[Any, Sequence[int], tuple[int, ...]]
# Builds and binds each call's stages. It gives None if the kernels must be written again.
BindAll: TypeAlias = Callable[[Sequence[Call], Sequence[Stages]], list[list[Bound]] | None]

_BOUND_VARIANTS = 8


def is_due(call: Call, stage: Stage) -> bool:
    if stage.copies and stage.inputs and call.inputs[stage.inputs[0]] is call.outputs[0]:
        return False
    return not (call.is_packed and stage.packs)


class _BoundStage:
    """One stage, in every call of a kernel."""

    def __init__(self, stage: Stage, definition: Definition) -> None:
        self.global_size = [1] * len(stage.global_size)
        self.setters: list[Callable[[int, Any], None]] = []
        self._arguments = [
            (number, Struct(argument.value.dtype.char).pack)
            for number, argument in enumerate(stage.arguments, len(definition.buffers))
            if isinstance(argument.value, SymbolicScalar)
        ]
        self._values: Sequence[int | None] = [None] * len(self._arguments)

    def resize(self, global_size: Sequence[int], values: Sequence[int]) -> None:
        self.global_size[:] = global_size
        for (number, pack), old, new in zip(self._arguments, self._values, values, strict=True):
            if new != old:
                packed = pack(new)
                for set_argument in self.setters:
                    set_argument(number, packed)
        self._values = values


class _BoundVariant:
    def __init__(self, variant: Variant, calls: Sequence[Call], bound: list[list[Bound]]) -> None:
        self._launches = variant.launches
        self._stages = [_BoundStage(*pair) for pair in variant.stages]
        self.bound: list[list[Bound]] = []
        for call, functions in zip(calls, bound, strict=True):
            pairs = zip(self._stages, variant.stages, strict=True)
            due = [shared for shared, (stage, _) in pairs if is_due(call, stage)]
            self.bound.append([])
            for shared, (function, _, local_size) in zip(due, functions, strict=True):
                shared.setters.append(scalar_setter(function))
                self.bound[-1].append((function, shared.global_size, local_size))

    def resize(self, sizes: Sequence[int]) -> bool:
        """Whether these sizes pass its guards."""
        if (launches := self._launches(sizes)) is None:
            return False
        for stage, launch in zip(self._stages, launches, strict=True):
            stage.resize(*launch)
        return True


class _CallsOfKernel:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.calls = kernel, list[Call]()
        # What each call launches, which changes in place with the variant.
        self.queued: list[list[Bound]] = []
        self.current: _BoundVariant | None = None
        self.variants = cachetools.LRUCache[Variant, _BoundVariant](_BOUND_VARIANTS)

    def use(self, variant: Variant, sizes: Sequence[int]) -> None:
        self.current = self.variants[variant]
        self.current.resize(sizes)
        for queued, bound in zip(self.queued, self.current.bound, strict=True):
            queued[:] = bound


class ResizableLaunches:
    def __init__(
        self,
        calls: Sequence[Call],
        variants_of: Callable[[Sequence[Kernel], Sequence[int]], list[Variant]],
        bind_all: BindAll,
    ) -> None:
        self._variants_of, self._bind_all = variants_of, bind_all
        self.queued: list[list[Bound]] = [[] for _ in calls]
        by_kernel: dict[Kernel, _CallsOfKernel] = {}
        for call, queued in zip(calls, self.queued, strict=True):
            if (alike := by_kernel.get(call.kernel)) is None:
                alike = by_kernel[call.kernel] = _CallsOfKernel(call.kernel)
            alike.calls.append(call)
            alike.queued.append(queued)
        self._kernels = list(by_kernel.values())

    def resize(self, sizes: Sequence[int]) -> bool:
        """Whether some kernel has changed to another variant."""
        stale = [x for x in self._kernels if not (x.current and x.current.resize(sizes))]
        while stale and not self._change(stale, sizes):
            pass
        return bool(stale)

    def _change(self, stale: Sequence[_CallsOfKernel], sizes: Sequence[int]) -> bool:
        chosen = dict(zip(stale, self._variants_of([x.kernel for x in stale], sizes), strict=True))
        if new := [alike for alike in stale if chosen[alike] not in alike.variants]:
            calls = [call for alike in new for call in alike.calls]
            bound = self._bind_all(calls, [chosen[x].stages for x in new for _ in x.calls])
            if bound is None:
                return False
            for alike in new:
                own, bound = bound[: len(alike.calls)], bound[len(alike.calls) :]
                alike.variants[chosen[alike]] = _BoundVariant(chosen[alike], alike.calls, own)
        for alike, variant in chosen.items():
            alike.use(variant, sizes)
        return True
