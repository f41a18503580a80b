"""How attention's templates address and read their operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from dataflow import dtypes
from dataflow.dtypes import DType
from dataflow.ir.attention import UNIFORM_BITS, AttentionOp, Change, Step
from dataflow.ir.strides import Axis, Strides
from dataflow.primitives import elementwise as each
from dataflow.support.symbolic.arithmetic import surely_equal
from workers.codegen import arithmetic
from workers.codegen.contraction.packing import Packing, widened
from workers.codegen.jobs import Jobs
from workers.codegen.source import c_type, size


@dataclass(frozen=True)
class Tensor:
    """An operand or a result. Its last axis has a stride of one, or else does not vary."""

    buffer: str
    dtype: DType
    strides: Strides
    packing: Packing
    lanes: int

    @property
    def pointer(self) -> str:
        return f"global const {c_type(self.dtype)} *"

    @property
    def depth(self) -> int:
        return self.strides.shape[3]

    def varies(self, axis: int) -> bool:
        return any(not surely_equal(run.stride, 0) for run in self.strides.axes[axis])

    def at(self, *indices: str) -> str:
        """The address of an element, given its first few indices."""
        terms = [self.buffer]
        if not surely_equal(self.strides.offset, 0):
            terms.append(size(self.strides.offset, f"{self.buffer} start"))
        for number, (index, axis) in enumerate(zip(indices, self.strides.axes, strict=False)):
            terms += _offsets(index, axis, f"{self.buffer} axis {number}")
        return f"({' + '.join(terms)})"

    def floats(self, pointer: str, count: int = 1) -> str:
        """Neighbouring elements. A bool is 0 or 1."""
        text = widened(self.dtype, pointer, count)
        if self.dtype is not dtypes.bool:
            return text
        return (
            f"convert_float{count}(convert_int{count}({text}))" if count > 1 else f"(float){text}"
        )

    def along(self, pointer: str) -> list[str]:
        """A row's vectors of steps, which end in zeros."""
        packing, dtype, terms = self.packing, self.dtype, self.packing.terms

        def step(first: int) -> str:
            if first + terms <= self.depth:
                return packing.along(dtype, f"{pointer} + {first}", 1)
            return packing.across(dtype, f"{pointer} + {first}", None, 1)

        return [
            packing.along(dtype, f"{pointer} + {first}", self.lanes)
            if first + self.lanes * terms <= self.depth
            else self._padded([step(x) for x in range(first, self.depth, terms)])
            for first in range(0, self.depth, self.lanes * terms)
        ]

    def across(self, pointer: str, following: str, where: str = "") -> list[str]:
        """The vectors of one step for each element of a row. A pair's second row is `following`."""

        def read(first: int, count: int) -> str:
            rows = f"{pointer} + {first}", f"{following} + {first}"
            return self.packing.across(self.dtype, *rows, count, where)

        return [
            read(first, self.lanes)
            if first + self.lanes <= self.depth
            else self._padded([read(x, 1) for x in range(first, self.depth)])
            for first in range(0, self.depth, self.lanes)
        ]

    def widened(self, pointer: str) -> list[str]:
        """A row's vectors of floats, which end in zeros."""
        return Tensor(self.buffer, self.dtype, self.strides, Packing(), self.lanes).along(pointer)

    def _padded(self, elements: list[str]) -> str:
        return f"(vec)({', '.join(elements + ['0.0f'] * (self.lanes - len(elements)))})"


def template_names(
    jobs: Jobs, packing: Packing, lanes: int, helpers: dict[str, None]
) -> dict[str, Any]:
    """What every schedule's templates use. Functions that they call are added to `helpers`."""
    op, types = jobs.step.primitive, jobs.operand_types
    assert isinstance(op, AttentionOp)
    tensor, results = partial(Tensor, packing=packing, lanes=lanes), op.result_types(*types)
    given = enumerate(zip(types, op.strides(*types), strict=True))
    return {
        **op.named([tensor(f"in{n}", x.dtype, strides) for n, (x, strides) in given])._asdict(),
        "results": {
            number: tensor(buffer, dtypes.float32, Strides.dense(results[number].shape))
            for number, buffer in jobs.outputs.items()
        },
        "is_safe": op.is_safe,
        "is_clang": jobs.target.is_clang,
        "final_steps": final_steps(op.steps),
        "Change": Change,
        "uniform_bits": UNIFORM_BITS,
        "number": partial(arithmetic.literal, dtype=dtypes.float32),
        "tanh": lambda x: arithmetic.apply(each.tanh, (x,), dtypes.float32, lanes, helpers),
    }


def has_slopes(steps: Iterable[Step]) -> bool:
    """Otherwise the derivative of the steps is one number, wherever a weight is not zero."""
    return any(step.change is Change.TANH or not step.is_absolute for step in steps)


def final_steps(steps: Sequence[Step]) -> int:
    """How many of the last ones could not bring back a score that is hidden."""
    return len(list(takewhile(_leaves_hidden, reversed(steps))))


def _leaves_hidden(step: Step) -> bool:
    """Whether a score of -inf stays so."""
    return step.change is Change.BIAS or (step.hides and step.is_absolute)


def _offsets(index: str, axis: Axis, meaning: str) -> list[str]:
    terms = []
    for number, run in reversed(list(enumerate(axis))):
        length = size(run.length, f"{meaning} length {number}")
        if not surely_equal(run.stride, 0):
            within = f"({index}) % {length}" if number else f"({index})"
            terms.append(f"{within} * {size(run.stride, f'{meaning} stride {number}')}")
        index = f"({index}) / {length}"
    return terms
