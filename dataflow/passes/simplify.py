"""Every rewrite that holds on any device, in order.

They remove work that need not be done, and change no result beyond the order of a sum or the place
of a rounding in a gradient.
"""

from __future__ import annotations

from dataflow.ir.nodes import Computation
from dataflow.ir.rewriter import rewrite
from dataflow.passes import algebra, convolutions, products, sums, unpooling, vectors
from dataflow.passes.attention.rewrite import fuse_attention
from dataflow.passes.batch_major import keep_batch_outermost
from dataflow.passes.decompose import decompose
from dataflow.passes.layouts import sink_transposes
from dataflow.passes.rows import unread
from dataflow.passes.scales import fold_scales
from dataflow.passes.scatters import separate_scatter
from dataflow.passes.size_constants import fold_sizes
from dataflow.support import switches
from dataflow.support.gc_pause import collector_paused


@collector_paused()
def simplify(computation: Computation) -> Computation:
    computation = decompose(computation)
    if not switches.enabled("simplify"):
        return computation
    computation = keep_batch_outermost(fold_scales(sink_transposes(computation)))
    rules = (
        sums.join_pads,
        fold_sizes,
        *algebra.RULES,
        products.unmerge_batch,
        *unpooling.RULES,
        *unread.RULES,
        sums.factor_sum,
    )
    computation = rewrite(computation, *rules, exhaustive=True)
    computation = unread.drop_unread_rows(fuse_attention(computation))
    last = *vectors.RULES, *products.RULES, *convolutions.RULES, separate_scatter
    return rewrite(computation, *last)
