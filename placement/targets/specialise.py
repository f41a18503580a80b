"""The stage that fits a computation to its targets: it legalises types and picks algorithms.

What changes the work, the bytes or the rounding comes before placement, in `legalise`, so that
sharding, the cost model and recomputation see what will run. That holds only rules which every
target shares. What depends on a node's own device comes after, in `specialise`. `scratch` then
tells the memory planner what each kernel needs.
"""

from __future__ import annotations

from dataclasses import replace

from dataflow.core.origin import Precision
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import Rule
from dataflow.ir.rewriter import rewrite
from dataflow.primitives.pooling import Unpool
from dataflow.support import switches
from placement.fusion.fuse import fuse
from placement.fusion.kernel import Group
from placement.targets import (
    attention,
    checks,
    decompositions,
    float64,
    half,
    pooled,
    sparsity,
    vector_products,
    winograd,
)
from placement.targets.autocast import autocast
from placement.targets.logits.blocks import in_row_blocks
from placement.targets.loops.persistent import with_persistent_loops
from placement.targets.loops.stacks import with_stacks
from placement.topology import Topology

# The rules of each kind of device.
_ALGORITHMS = {
    "CPU": (sparsity.skip_zeros, winograd.transform),
    "GPU": (vector_products.as_reduction, checks.check_extreme),
}


def legalise(computation: Computation, precision: Precision = "float32") -> Computation:
    """For a computation that is not placed yet. Doing it again changes nothing."""
    computation = decompositions.if_switched_off(computation)
    if switches.enabled("simplify") and any(type(x.primitive) is Unpool for x in computation.nodes):
        computation = rewrite(computation, pooled.read_winners)
    return half.widen(autocast(computation, precision))


def specialise(placed: Computation, topology: Topology, lean: bool = False) -> Computation:
    """If `lean`, it prefers what takes less memory."""
    placed = with_persistent_loops(with_stacks(placed, lean), topology)
    placed = in_row_blocks(placed, topology, lean)
    rules = (
        _only_on(kind, rule, topology)
        for kind in dict.fromkeys(device.kind for device in topology.devices)
        for rule in _ALGORITHMS.get(kind, ())
    )
    placed = decompositions.where_no_kernel(placed, topology)
    placed = attention.with_views(attention.with_casts_absorbed(placed, _gpus(topology)))
    placed = pooled.unpooled_for_tiles(placed, topology)
    return float64.with_float64_on_hosts(rewrite(placed, *rules), topology)


def fuse_for_targets(placed: Computation, topology: Topology) -> list[Group]:
    """The groups that `fuse` makes for any device, joined where a target has a kernel for two."""
    return pooled.join_pools(fuse(placed, _gpus(topology)), placed, topology)


def _gpus(topology: Topology) -> set[int]:
    return {at for at, device in enumerate(topology.devices) if device.schedule == "gpu"}


def _only_on(kind: str, rule: Rule, topology: Topology) -> Rule:
    def where(node: Node) -> object:
        is_there = topology.devices[node.device or 0].kind == kind
        return is_there and (rule.pattern.where is None or rule.pattern.where(node))

    return replace(rule, pattern=replace(rule.pattern, where=where))
