"""Turns templates into stages: what the two schedules share."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.primitives.elementwise import add
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape
from dataflow.primitives.pooling import Pool, PoolWinner
from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import deferred, divides
from dataflow.support.symbolic.size import varies
from placement.fusion.kernel import Kernel
from placement.targets.scratch import most_splits
from workers.codegen.contraction.geometry import Product, geometry_of
from workers.codegen.contraction.packing import Operand, Packing
from workers.codegen.contraction.pooling import PoolingEpilogue
from workers.codegen.epilogue import Epilogue
from workers.codegen.launch import ceil_div
from workers.codegen.source import ALONE, Stage, Target, c_type, count, index_type, render

# No work-item adds more terms than this, if the sum can be split. It adds them a few hundred at a
# time, so a float32 sum of millions of terms rounds no worse than three short ones.
_LONGEST_SPLIT = 1 << 16


@dataclass(frozen=True)
class StageSpec:
    """A template, its work-items, the sizes that it takes by value and the names that it uses.

    Under split-K one size is `splits`, and the template declares which `split` it has. It ends
    each sum with `store(sum, width)`, in a block that declares `row` and `column`.
    """

    template: str
    global_size: tuple[int, ...]
    sizes: Mapping[str, int]
    names: Mapping[str, Any]
    local_size: tuple[int, ...] = ALONE
    # If given, it writes the body from `store`, and `template` is only a label.
    write: Callable[[Callable[[str, int], str]], str] | None = None

    @property
    def splits(self) -> int:
        return self.sizes.get("splits", 1)


class Writer:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.target = target
        self.pooling = PoolingEpilogue(kernel) if kernel.find(Pool, PoolWinner) else None
        self.epilogue = self.pooling or Epilogue(kernel)
        self.result = self.epilogue.contraction.type
        self.columns: int = self.result.shape[-1]
        primitive = self.epilogue.contraction.primitive
        self.geometry = geometry_of(primitive, self.result, *self.epilogue.operand_types)
        # Each group of a convolution's channels is a product of its own, with this many columns.
        groups = 1 if isinstance(self.geometry, Product) else self.geometry.patches.groups
        self.group_columns = self.columns // groups
        self.any_columns = target.sizes_vary or varies(self.columns)
        self.dtype = self.result.dtype
        # What the epilogue writes and reads element by element.
        self._result_buffers = [f"out{number}" for number in range(len(kernel.outputs))] + [
            f"in{number}"
            for number, type in enumerate(kernel.inputs)
            if type.size == self.result.size and number not in self.epilogue.operands
        ]
        steps = [x.primitive for x in kernel.body if not isinstance(x.primitive, Reshape)]
        self._accumulates = (
            isinstance(primitive, MatMul)
            and steps == [primitive, add]
            and len(self._result_buffers) > len(kernel.outputs)
        )
        # Integers wrap, which C promises only for unsigned ones.
        floating = self.dtype.is_floating
        self.summed = self.dtype if floating else dtypes.as_dtype(f"uint{8 * self.dtype.size}")
        self.index = index_type(kernel, target)

    def is_ragged(self, width: int) -> bool:
        """Whether the source must allow for columns that are left over from runs of this many."""
        return width > 1 and (self.any_columns or self.group_columns % width > 0)

    def most_splits(self, inner: int) -> int:
        if not switches.enabled("split_sums"):
            return 1
        return most_splits(self.target.schedule, self.result, inner, *self.epilogue.operand_types)

    def splits(self, inner: int, wanted: int) -> int:
        return deferred(split_count, self.most_splits(inner), inner, wanted, least=1)

    def stages(self, spec: StageSpec) -> list[Stage]:
        """The stage that makes the sums and, under split-K, one that adds the partial sums."""
        if spec.splits < 2:
            return [self._with_epilogue(spec)]
        size = self.result.size
        keeping = replace(spec, sizes={**spec.sizes, "size": size})
        widest = self.target.lanes(self.dtype) if self.target.schedule == "cpu" else 4
        lanes = max(n for n in (1, 2, 4, 8, 16) if n <= widest and divides(n, self.columns))
        lanes = 1 if self.target.sizes_vary else lanes
        group = min(64, self.target.max_work_group_size)
        adding = StageSpec(
            "add_splits",
            (ceil_div(size // lanes, group) * group,),
            {"size": size, "splits": spec.splits},
            {"lanes": lanes},
            (group,),
        )
        return [
            self.stage(keeping, store=self._keep, result_buffers=()),
            self._with_epilogue(adding),
        ]

    def _with_epilogue(self, spec: StageSpec) -> Stage:
        stage = self.stage(spec, store=self._finish, result_buffers=self._result_buffers)
        arguments, helpers = stage.arguments + self.epilogue.arguments, self.epilogue.helpers
        return replace(stage, arguments=arguments, helpers=helpers, in_place=self._accumulates)

    def stage(self, spec: StageSpec, **names: Any) -> Stage:
        """One stage, with no epilogue of its own."""
        body = spec.write(names["store"]) if spec.write else self._filled_in(spec, **names)
        arguments = tuple(count(name, n, self.index) for name, n in spec.sizes.items())
        sizes, packs = (spec.global_size, spec.local_size), spec.template.endswith("_filters")
        return Stage(spec.template, body, *sizes, arguments, packs=packs)

    def _filled_in(self, spec: StageSpec, **names: Any) -> str:
        scalar = c_type(self.summed)
        cast = "" if self.summed is self.dtype else f"(global const {scalar} *)"
        a, b, *winners = (f"{cast}in{number}" for number in self.epilogue.operands)
        packing = Packing(self.dtype.is_floating)
        from_a, from_b = (Operand(packing, x.dtype) for x in self.epilogue.operand_types[:2])
        return render(
            f"{spec.template}.cl",
            a=a,
            b=b,
            winners=winners[0] if winners else None,
            pooling=self.pooling,
            scalar=scalar,
            mask_type="int" if self.dtype.size == 4 else "long",
            itemsize=self.dtype.size,
            index=c_type(dtypes.as_dtype(self.index)),
            columns=self.columns,
            group_columns=self.group_columns,
            is_clang=self.target.is_clang,
            sizes_vary=self.any_columns,
            is_split=spec.splits > 1,
            is_ragged=self.is_ragged,
            written_out=written_out,
            **{
                "multiply_add": self._multiply_add,
                "from_a": from_a,
                "from_b": from_b,
                **spec.names,
            },
            **names,
        )

    def _multiply_add(self, x: str, y: str, total: str) -> str:
        """For vectors only: C would promote narrow scalars to a signed type."""
        return f"fma({x}, {y}, {total})" if self.dtype.is_floating else f"({x} * {y} + {total})"

    def _finish(self, total: str, width: int) -> str:
        if self.summed is not self.dtype:
            total = f"as_{c_type(self.dtype, width)}({total})"
        assert isinstance(self.epilogue, Epilogue)
        return self.epilogue.store(total, "row", "column", width)

    def _keep(self, total: str, width: int) -> str:
        place = "(global scalar *)scratch + split * size + row * columns + column"
        return f"vstore{width}({total}, 0, {place});" if width > 1 else f"*({place}) = {total};"


def split_count(allowed: int, inner: int, wanted: int) -> int:
    """The split-K factor, if `wanted` would keep the device busy."""
    return min(allowed, wanted * ceil_div(inner, wanted * _LONGEST_SPLIT))


@lru_cache(1024)
def written_out(statement: str, **counts: int) -> str:
    """The statement for each value of these counters. A compiler is slow to unroll such loops."""
    template = re.sub(rf"\b({'|'.join(counts)})\b", r"{\1}", statement)
    values = (dict(zip(counts, each, strict=True)) for each in np.ndindex(*counts.values()))
    return "\n".join(f"{template.format_map(each)};" for each in values)
