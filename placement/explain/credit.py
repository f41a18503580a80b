"""What a kernel does, and which ops its time counts for."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Movement
from dataflow.support.symbolic.size import estimate
from dataflow.support.union_find import DisjointSets
from placement.fusion.kernel import PRODUCTS, Kernel
from placement.topology import Rates
from placement.work import Work


@dataclass(frozen=True)
class Account:
    # The main instruction of each part that feeds no other, with that part's share of the time.
    # A fused kernel has one part, and a batch has one for each member.
    parts: tuple[tuple[int, float], ...]
    flops: float  # of its products and convolutions
    precision: str | None  # the type in which those take their operands
    is_light: bool  # it only moves elements, and works on them one by one


def account(kernel: Kernel) -> Account:
    first = len(kernel.inputs)
    joined = DisjointSets(len(kernel.body))
    for at, step in enumerate(kernel.body):
        for operand in step.operands:
            # Parts that share only a scalar, such as a learning rate, are still apart.
            if operand >= first and (kernel.type_of(operand).size > 1 or step.type.size == 1):
                joined.join(at, operand - first)
    stored = {value - first for value in kernel.outputs}
    works: dict[int, Work] = defaultdict(lambda: Work(launches=0))
    ranks: dict[int, tuple[float, float, bool, int]] = {}
    flops, precision = 0.0, None
    for at, step in enumerate(kernel.body):
        part, operands = joined.find(at), [kernel.type_of(x) for x in step.operands]
        works[part].add(step.primitive, step.type, *operands)
        works[part].nbytes += step.type.nbytes * (at in stored)
        is_light = isinstance(step.primitive, Elementwise | Movement) or not operands
        weight = 0 if is_light else max(estimate(step.primitive.flops(step.type, *operands)), 1)
        products = weight if isinstance(step.primitive, PRODUCTS) else 0
        flops += products
        rank = products, weight, at in stored, at
        ranks[part] = max(ranks.get(part, rank), rank)
        if multiplicands := step.primitive.multiplicands:
            precision = str(operands[multiplicands[0]].dtype)
    weights = {x: work.seconds(Rates()) for x, work in works.items() if work.nbytes}
    total = sum(weights.values())
    parts = [(ranks[part][-1], weight / total) for part, weight in weights.items()]
    return Account(
        tuple(parts) or ((len(kernel.body) - 1, 1.0),),
        flops,
        precision,
        not any(rank[1] for rank in ranks.values()),
    )
