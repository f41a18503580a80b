"""Recovers the logits behind probabilities."""

from __future__ import annotations

from collections.abc import Callable

from dataflow.core.tensor import Tensor
from dataflow.dtypes import finfo
from dataflow.ops.math import log, maximum
from dataflow.primitives import elementwise
from dataflow.primitives.movement import Reshape, Slice, Transpose
from dataflow.primitives.shaping import ExpandDims, Identity, Squeeze


class Logits(dict[tuple[str, Tensor], Tensor]):
    """What each "softmax" or "sigmoid" of a graph's layers was given, by what it gave.

    A cross-entropy starts from there, and so keeps its gradient where a probability rounds to 0.
    """

    @classmethod
    def through(cls, rearrange: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`rearrange(x)`, whose logits are known if those of `x` are."""
        known, result = x.graph._attached(cls), rearrange(x)
        for kind in ("softmax", "sigmoid"):
            if (kind, x) in known:
                known[kind, result] = rearrange(known[kind, x])
        return result

    @classmethod
    def behind(cls, kind: str, x: Tensor) -> Tensor | None:
        """The logits of `x`, if a softmax or sigmoid gave it, even one that is no layer's."""
        if (known := x.graph._attached(cls).get((kind, x))) is not None:
            return known
        primitive, inputs = x.op._primitive, x.op.inputs
        if kind == "sigmoid" and primitive is elementwise.sigmoid:
            return inputs[0]
        if kind == x.op._origin.kind == "softmax":
            # A logarithm undoes it, but for a shift that a cross-entropy ignores.
            return log(maximum(x, finfo(x.dtype).tiny))
        # A softmax must keep its last axis, whereas a sigmoid's elements may go anywhere.
        moves = (Reshape, Transpose, Slice, Squeeze, ExpandDims) if kind == "sigmoid" else ()
        if isinstance(primitive, (Identity, *moves)) and len(inputs) == 1:
            inner = cls.behind(kind, inputs[0])
            return None if inner is None else x.graph._add(primitive, [inner])
        return None
