"""Ops with several results that stay whole, all the way to a kernel of their own.

    %3 = Cell(result=0)(%1, %2)  --.
    %4 = Cell(result=1)(%1, %2)  --+--> one kernel with two outputs

Each result is an ordinary node, so no stage needs a rule for tuples, and a result that nothing
reads is dropped like any other. Fusion joins the nodes of one call that share a device. Wherever
they are parted, each is computed alone, which is slower and never wrong.

The decomposition is the op's definition: the evaluator runs it, and a target that has no kernel
gets it in the op's place (`placement/targets/decompositions.py`).
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.dtypes import as_dtype
from dataflow.ir.builder import Builder
from dataflow.ir.evaluator import evaluate
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.base import Emit, Primitive, Sharding
from dataflow.primitives.boundary import Feed, Fetch
from dataflow.primitives.standalone import Standalone


class Splitting(NamedTuple):
    """A `Sharding`, for all the results at once."""

    operands: tuple[int | None, ...]
    results: tuple[int | Primitive, ...]


@dataclass(frozen=True)
class Fused(Standalone):
    """A subclass is a frozen dataclass of its attributes, none of which is an operand's size.

    Its `flops` are those of one result, and the results' add up to the kernel's.
    """

    result: int = field(default=0, kw_only=True)

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        raise NotImplementedError

    def decompose(self, emit: Builder, *operands: Node) -> Sequence[Node]:
        """Every result in ordinary primitives. No pass will simplify them."""
        raise NotImplementedError

    def has_kernel(self, schedule: str, *operands: TensorType) -> bool:
        """Whether a generator serves these operands under a schedule, "cpu" or "gpu"."""
        return False

    def splits(self, *operands: TensorType) -> Iterator[Splitting]:
        """Every way to compute it in pieces."""
        return iter(())

    def working_bytes(self, wanted: frozenset[int], *operands: TensorType) -> int:
        """The most scratch memory that a kernel for these results uses."""
        return 0

    @property
    def call(self) -> Self:
        """What its results have in common."""
        return replace(self, result=0) if self.result else self

    def emit(self, emit: Emit, *operands: Node) -> tuple[Node, ...]:
        """A node for each result."""
        count = len(self.result_types(*(x.type for x in operands)))
        return tuple(emit(replace(self, result=number), *operands) for number in range(count))

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result_types(*operands)[self.result]

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return (Sharding(x.operands, x.results[self.result]) for x in self.splits(*operands))

    def evaluate(self, *operands: np.ndarray) -> Any:
        return self.evaluate_several([self.result], *operands)[self.result]

    def evaluate_several(
        self, wanted: Collection[int], *operands: np.ndarray
    ) -> dict[int, np.ndarray]:
        emit = Builder()
        taken = tuple(TensorType(as_dtype(x.dtype), x.shape) for x in operands)
        results = self.decompose(emit, *(emit(Feed(*each)) for each in enumerate(taken)))
        given = tuple(emit(Fetch(at), results[number]).type for at, number in enumerate(wanted))
        decomposition = Computation((), taken, given).with_nodes(emit.nodes)
        return dict(zip(wanted, evaluate(decomposition, operands).fetches, strict=True))
