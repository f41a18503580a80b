"""How a GPU's work-items combine their totals: by shuffles within subgroups, where it has those.

That takes one barrier, against nine for a tree in local memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workers.codegen.accumulator import Accumulator
from workers.codegen.source import Stage, Target, render


@dataclass(frozen=True)
class Shuffle:
    """Gives each lane the float of the lane whose number differs by an exclusive or."""

    name: str
    vendor: str  # any other device runs a stand-in
    lanes: int


# AMD's swizzle stays within 32 lanes, whatever the size of a wavefront.
SHUFFLES = {
    each.name: each
    for each in (
        Shuffle("nvidia_shuffle", "nvidia", 32),
        Shuffle("amd_shuffle", "amd", 32),
        Shuffle("intel_shuffle", "intel", 16),
    )
}


def shuffle_for(target: Target, threads: int, sums: Sequence[Accumulator]) -> Shuffle | None:
    if not sums or any(each.type() != "float" for each in sums):
        return None
    offered = (SHUFFLES[name] for name in target.features if name in SHUFFLES)
    return next((each for each in offered if threads >= each.lanes), None)


def using(stage: Stage, shuffle: Shuffle | None, target: Target) -> Stage:
    """The stage, with what its body's SHUFFLE needs."""
    if shuffle is None:
        return stage
    vendor = shuffle.vendor if shuffle.vendor == target.vendor else ""
    exchange = "" if vendor else f"local float exchange[{stage.local_size[0]}];\n"
    return replace(
        stage,
        body=exchange + stage.body,
        helpers=(*stage.helpers, render("shuffle.cl", vendor=vendor)),
        features=(shuffle.name,),
        attributes=f"intel_reqd_sub_group_size({shuffle.lanes})" if vendor == "intel" else "",
    )
