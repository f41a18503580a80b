"""Turns templates into stages: what the two schedules share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dataflow import dtypes, switches
from placement.kernel import Kernel
from placement.scratch import most_pieces
from workers.kernels.epilogue import Epilogue
from workers.kernels.source import Argument, Stage, Target, c_type, index_type, render

# No work-item adds more terms than this, if the sum can be split. With each block of a few hundred
# terms summed apart, that keeps the rounding of a float32 sum of equal terms near 1e-6.
_LONGEST_PIECE = 1 << 16


def parts(size: int, part: int) -> int:
    """How many parts of this size cover `size`."""
    return -(-size // part)


class Writer:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.target = target
        self.epilogue = Epilogue(kernel)
        self.result = self.epilogue.contraction.type
        self.columns: int = self.result.shape[-1]
        self.dtype = self.result.dtype
        # Integers wrap, which C promises only for unsigned ones.
        floating = self.dtype.is_floating
        self._summed = self.dtype if floating else dtypes.as_dtype(f"uint{8 * self.dtype.size}")
        # Narrow indices save a GPU registers, and gain a CPU nothing.
        self._index = index_type(kernel) if target.schedule == "gpu" else np.int64

    def pieces(self, inner: int, wanted: int) -> int:
        """Into how many pieces to cut the sum, if `wanted` would keep the device busy."""
        if not switches.enabled("split_sums"):
            return 1
        allowed = most_pieces(self.result, inner, *self.epilogue.operand_types)
        return min(allowed, max(wanted, parts(inner, _LONGEST_PIECE)))

    def stages(
        self,
        template: str,
        global_size: tuple[int, ...],
        local_size: tuple[int, ...],
        sizes: Mapping[str, int],
        *,
        pieces: int = 1,
        **names: Any,
    ) -> list[Stage]:
        """The launch that computes the result and, if it leaves pieces, one that adds them up.

        `sizes` become by-value arguments. The template calls `store(sum, width)` where `row`,
        `column` and `piece` are declared.
        """
        if pieces == 1:
            return [self._finishing(template, global_size, local_size, sizes, names)]
        size = self.result.size
        sizes = {**sizes, "size": size}
        first = self.stage(template, global_size, local_size, sizes, store=self._keep, **names)
        on_cpu = self.target.schedule == "cpu"
        widest = self.target.lanes(self.dtype) if on_cpu else 4
        lanes = max(n for n in (1, 2, 4, 8, 16) if n <= widest and self.columns % n == 0)
        group = min(64, self.target.max_work_group_size)
        grid = (parts(size // lanes, group) * group,)
        sizes = {"size": size, "pieces": pieces}
        return [first, self._finishing("add_pieces", grid, (group,), sizes, {"lanes": lanes})]

    def stage(
        self,
        template: str,
        global_size: tuple[int, ...],
        local_size: tuple[int, ...],
        sizes: Mapping[str, int],
        **names: Any,
    ) -> Stage:
        """A launch that does not run the epilogue."""
        scalar = c_type(self._summed)
        cast = "" if self._summed is self.dtype else f"(global const {scalar} *)"
        a, b = (f"{cast}in{number}" for number in self.epilogue.operands)
        body = render(
            f"{template}.cl",
            __package__,
            a=a,
            b=b,
            scalar=scalar,
            index=c_type(dtypes.as_dtype(self._index)),
            columns=self.columns,
            multiply_add=self._multiply_add,
            **names,
        )
        arguments = tuple(Argument(name, self._index(size)) for name, size in sizes.items())
        return Stage(template, body, global_size, local_size, arguments)

    def _finishing(
        self,
        template: str,
        global_size: tuple[int, ...],
        local_size: tuple[int, ...],
        sizes: Mapping[str, int],
        names: Mapping[str, Any],
    ) -> Stage:
        stage = self.stage(template, global_size, local_size, sizes, store=self._finish, **names)
        arguments = stage.arguments + self.epilogue.arguments
        return replace(stage, arguments=arguments, helpers=self.epilogue.helpers)

    def _multiply_add(self, x: str, y: str, total: str) -> str:
        return f"fma({x}, {y}, {total})" if self.dtype.is_floating else f"{x} * {y} + {total}"

    def _finish(self, total: str, width: int) -> str:
        if self._summed is not self.dtype:
            total = f"as_{c_type(self.dtype, width)}({total})"
        return self.epilogue.store(total, "row", "column", width)

    def _keep(self, total: str, width: int) -> str:
        place = "(global scalar *)scratch + piece * size + row * columns + column"
        return f"vstore{width}({total}, 0, {place});" if width > 1 else f"*({place}) = {total};"
