"""Running statistics, which update with a training step that depends on them and with no other op.

A layer leaves its writes here, under the tensor that it returned. No op depends on them until an
optimiser finds that tensor behind its gradients. They are in `UPDATE_OPS` too, and since an op runs
at most once in a run, a script that also depends on that collection updates them once.
"""

from __future__ import annotations

from collections.abc import Sequence

from dataflow.core.graph import GraphKeys
from dataflow.core.tensor import Operation, Tensor, needed


class _Waiting(dict[Operation, Sequence[Tensor]]):
    """A graph's writes of running statistics, by the output of the layer that made them."""


def update_when_trained(output: Tensor, writes: Sequence[Tensor]) -> None:
    output.graph._attached(_Waiting)[output.op] = writes
    for write in writes:
        output.graph.add_to_collection(GraphKeys.UPDATE_OPS, write)


def updates_behind(steps: Sequence[Tensor]) -> list[Tensor]:
    """Claim, for a training step, the writes of the layers that its updates depend on."""
    graph = steps[0].graph
    waiting = graph._attached(_Waiting)
    behind = needed(step.op for step in steps) if waiting else []
    return [write for op in behind for write in waiting.get(op, ())]
