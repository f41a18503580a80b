"""A GPU reduces many computed indices to one, which is all that the host downloads to check."""

from __future__ import annotations

import numpy as np

from dataflow.ir.nodes import Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange, Feed
from dataflow.primitives.movement import Reshape
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.sources import Constant
from dataflow.support.symbolic.arithmetic import surely_less
from dataflow.support.symbolic.size import estimate

# The host checks this many in the time that two more launches take.
_MOST_DOWNLOADED = 1 << 14


def _is_large(check: Node) -> bool:
    (x,) = check.inputs
    while isinstance(x.primitive, Reshape):
        (x,) = x.inputs
    is_on_host = isinstance(x.primitive, Feed)
    size = x.type.size
    return not is_on_host and surely_less(0, size) and estimate(size) > _MOST_DOWNLOADED


@rule(op(CheckRange, "x", where=_is_large), switch="reduced_checks")
def check_extreme(emit: Rewriter, node: Node, x: Node) -> Node:
    axes = tuple(range(x.type.rank))
    least, most = (Reduce(y, axes).lower(emit, x) for y in (each.minimum, each.maximum))
    is_negative = emit(each.less, least, emit(Constant(np.zeros((), x.type.dtype.dtype))))
    return emit(node.primitive, emit(each.Select(), is_negative, least, most))
