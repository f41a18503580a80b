"""High-level ops, which carry their decomposition, like StableHLO's composites.

    the user's graph      the decomposition's ops, marked as one call
    a lowered segment     one node with several results          (lowering/recompose.py)
    after `decompose`     the decomposition's nodes again        (passes/decompose.py)

Gradients, saved models and ONNX export see only the first, so a new high-level op needs no rule for
them. A rewrite that runs before `decompose` can match the op and put something better in its place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation, Tensor
from dataflow.ir.evaluator import evaluate
from dataflow.ir.nodes import Computation
from dataflow.primitives.base import Primitive
from dataflow.primitives.flow import tuple_of


@dataclass(frozen=True, kw_only=True)
class HighLevelOp(Primitive):
    """A subclass is a frozen dataclass of its attributes, with a `build` method.

    Its node gives the results of `build`, and then its residuals: the other values of the
    decomposition that are read from outside, as by its gradient.
    """

    # Takes the operands by name, and gives a tuple of tensors. The first needs all the others.
    build: ClassVar[Callable[..., Any]]

    # The names of its node's operands. Those that were None are left out.
    operand_names: tuple[str, ...] = ()
    decomposition: Computation | None = field(default=None, repr=False, hash=False)

    def apply(self, **operands: Tensor | None) -> Any:
        """Add it to its operands' graph. Gives what `build` does."""
        given = {name: x for name, x in operands.items() if x is not None}
        graph = next(iter(given.values())).graph
        first, results = len(graph._operations), self.build(**given)
        site = CallSite(replace(self, operand_names=tuple(given)), tuple(given.values()), results)
        graph._attached(CallSites).update(dict.fromkeys(graph._operations[first:], site))
        return results

    def infer(self, *operands: TensorType) -> TensorType:
        assert self.decomposition is not None and operands == self.decomposition.feed_types
        return tuple_of(self.decomposition.fetch_types)

    def evaluate(self, *operands: np.ndarray) -> Any:
        assert self.decomposition is not None
        return tuple(evaluate(self.decomposition, operands).fetches)


@dataclass(frozen=True, eq=False)
class CallSite:
    primitive: HighLevelOp
    operands: Sequence[Tensor]
    results: Sequence[Tensor]


class CallSites(dict[Operation, CallSite]):
    """For each op of a graph that is part of a high-level op, the outermost such."""
