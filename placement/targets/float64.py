"""Float64 on devices that have none, such as Intel's Arc and Apple's GPUs.

Ordinary graphs hold a little of it: a quotient of integers, the positions of a resize. Such a
device stores those values, and its host computes them. So they restrict no strategy and no pin, and
the work around them stays in kernels. A model that is itself float64 would run wholly on the host
in that way, unnoticed, so it needs a device that has the type.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.lowering.partial_evaluation import PartialEvaluator
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Feed, Read
from dataflow.primitives.movement import Reshape
from dataflow.primitives.sources import Constant
from dataflow.primitives.standalone import needs_opencl
from placement.fusion.kernel import Group, Kernel
from placement.fusion.producers import is_given, runs_on_host
from placement.topology import Device, Topology


@dataclass(frozen=True)
class HostKernel(Primitive):
    """A kernel with one output, which NumPy computes."""

    kernel: Kernel
    ops: tuple[str, ...]  # the user's ops that it computes

    host_only = True

    def infer(self, *operands: TensorType) -> TensorType:
        return self.kernel.body[-1].type

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        steps = list(enumerate(self.kernel.body, len(operands)))
        last_reader = {x: number for number, step in steps for x in step.operands}
        values = dict(enumerate(operands))
        for number, step in steps:
            read = [values[x] for x in step.operands]
            values[number] = evaluate_primitive(step.primitive, step.type, read)
            for finished in {x for x in step.operands if last_reader[x] == number}:
                del values[finished]
        return values[self.kernel.outputs[0]]


def needing_float64(computation: Computation) -> set[Node]:
    """Float64 arithmetic on float64 placeholders and variables, scalars apart; what leads to it
    from them; and custom kernels that take or give the type."""
    derived: set[Node] = set()
    for node in filter(_is_float64, computation.nodes):
        if _is_models_own(node) or not derived.isdisjoint(node.inputs):
            derived.add(node)
    needing = {x for x in computation.nodes if needs_opencl(x.primitive) and _uses_float64(x)}
    for node in filter(derived.__contains__, reversed(computation.nodes)):
        if node in needing or (_is_arithmetic(node) and not runs_on_host(node)):
            needing |= {node, *derived.intersection(node.inputs)}
    return needing


def is_left_to_host(node: Node, device: Device) -> bool:
    """Whether it would be part of a kernel, if only the device had float64."""
    return not (device.float64 or is_given(node) or runs_on_host(node)) and _uses_float64(node)


def with_float64_on_hosts(placed: Computation, topology: Topology) -> Computation:
    """The same run, with no float64 in the kernels of a device that lacks it.

    What follows from constants alone becomes one. Any other node joins the host call that holds all
    its readers, or else ends a call of its own.
    """
    if all(device.float64 for device in topology.devices):
        return placed
    left = [x for x in placed.nodes if is_left_to_host(x, topology.devices[x.device or 0])]
    constants = _constants([*left, *(operand for node in left for operand in node.inputs)])
    calls = _calls([x for x in left if x not in constants], placed)
    folded = constants.keys() & left

    @rule(op(Primitive))
    def to_host(emit: Rewriter, _: Node) -> Node | None:
        if emit.original in folded:
            return emit(constants[emit.original])
        if emit.original not in calls:
            return None
        kernel, inputs = _host_kernel(calls[emit.original], constants)
        return emit(kernel, *map(emit.new.__getitem__, inputs))

    return rewrite(placed, to_host) if left else placed


def _constants(nodes: Sequence[Node]) -> dict[Node, Constant]:
    evaluator = PartialEvaluator({})
    with np.errstate(all="ignore"):
        values = {node: evaluator.constant(node) for node in nodes}
    return {
        node: Constant(np.asarray(value, order="C"))
        for node, value in values.items()
        if value is not None
    }


def _calls(nodes: Sequence[Node], placed: Computation) -> dict[Node, list[Node]]:
    """The nodes of each host call, in order, under its last."""
    consumers = placed.consumers()
    last_of: dict[Node, Node] = {}
    for node in reversed(nodes):
        last, *others = {last_of.get(reader) for reader in consumers[node]}
        if (
            last is None
            or others
            or (last.device, last.microbatch) != (node.device, node.microbatch)
        ):
            last = node
        last_of[node] = last
    calls: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        calls[last_of[node]].append(node)
    # A reshape of a stored value shares its buffer, and takes no kernel.
    return {
        last: members
        for last, members in calls.items()
        if not all(isinstance(x.primitive, Reshape) for x in members)
    }


def _host_kernel(
    members: Sequence[Node], constants: dict[Node, Constant]
) -> tuple[HostKernel, tuple[Node, ...]]:
    """With its operands. It holds its constants itself, so that none is read from the device."""
    inside = set(members)
    outside = dict.fromkeys(x for node in members for x in node.inputs if x not in inside)
    inputs = tuple(x for x in outside if x not in constants)
    new = {x: replace(x, primitive=constants[x], inputs=()) for x in outside if x in constants}
    for node in members:
        new[node] = replace(node, inputs=tuple(new.get(x, x) for x in node.inputs))
    kernel = Group(0, inputs, tuple(new.values()), (new[members[-1]],)).kernel()
    return HostKernel(kernel, tuple(dict.fromkeys(x.origin.name for x in members))), inputs


def _is_float64(node: Node) -> bool:
    return node.type.dtype is dtypes.float64


def _uses_float64(node: Node) -> bool:
    return any(map(_is_float64, (node, *node.inputs)))


def _is_models_own(node: Node) -> bool:
    """An iterator's elements, and the values of earlier segments, are also fed or read."""
    is_given_by_user = node.origin.kind in ("placeholder", "variable")
    return node.type.rank > 0 and is_given_by_user and isinstance(node.primitive, Feed | Read)


def _is_arithmetic(node: Node) -> bool:
    return node.primitive.flops(node.type, *node.operand_types) > 0
