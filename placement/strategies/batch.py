"""What every strategy that splits a batch first finds out about a run."""

from __future__ import annotations

from collections.abc import Mapping

from dataflow.ir.nodes import Computation
from dataflow.primitives.boundary import Feed, Write
from dataflow.support.symbolic.size import estimate
from placement.fusion.kernel import PRODUCTS
from placement.placer.constraints import Colocation


def confined_ops(colocations: Mapping[str, Colocation], count: int) -> dict[str, int]:
    """The one device of each op that cannot run on all `count` of them, by the op's name."""
    return {name: x.preferred[0] for name, x in colocations.items() if len(x.allowed) < count}


def batch_feeds(computation: Computation, confined: Mapping[str, int]) -> list[int]:
    """The feeds to split, largest first.

    They are those whose first size was None or, failing any, those as long as the largest feed. A
    segment of a run with control flow is also fed values that are no batch, so it marks its own.
    """
    free = [
        node.primitive
        for node in computation.nodes
        if isinstance(node.primitive, Feed) and node.type.rank and node.origin.name not in confined
    ]
    free.sort(key=lambda feed: -estimate(feed.type.nbytes))
    varying = [feed.index for feed in free if feed.index in computation.batched_feeds]
    if varying or computation.is_segment:
        return varying
    return [feed.index for feed in free if feed.type.shape[0] == free[0].type.shape[0]]


def is_training(computation: Computation) -> bool:
    """Whether it is a whole run that writes weights from gradients that it computes."""
    nodes = computation.nodes
    trained = (x for x in nodes if isinstance(x.primitive, Write) and x.type.dtype.is_floating)
    gradients = (x for x in nodes if x.origin.is_backward)
    heavy = (x for x in nodes if isinstance(x.primitive, PRODUCTS))
    return not computation.is_segment and any(trained) and any(gradients) and any(heavy)
