"""Makes one node of the nodes that each high-level op was lowered to.

A call stays decomposed unless it is a pure function of its operands, whole within one segment: so
when it draws random numbers, a value inside it is fed, or the run has no use for its first result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dataflow.core.tensor import Operation
from dataflow.ir.builder import Builder
from dataflow.ir.high_level import CallSite, CallSites
from dataflow.ir.nodes import Computation, Node
from dataflow.lowering.frame import Frame
from dataflow.primitives.boundary import Feed, Fetch, Read


@dataclass(frozen=True)
class _Call:
    site: CallSite
    operands: Sequence[Node]
    results: Sequence[Node]
    body: Sequence[Node]


class Recomposer:
    def __init__(self, frame: Frame) -> None:
        self._frame, self._sites = frame, frame.graph._attached(CallSites)
        self._bodies: dict[CallSite, list[Node]] = defaultdict(list)
        self._calls: list[_Call] = []

    def note(self, op: Operation, first: int) -> None:
        """`op` has been lowered to the frame's nodes from `first` on."""
        if (site := self._sites.get(op)) is None:
            return
        registers = self._frame.registers
        self._bodies[site] += (x for x in self._frame.nodes[first:] if x.origin is op._origin)
        if op is site.results[0].op:
            body = self._bodies.pop(site)
            if all(x.op in registers for x in (*site.operands, *site.results)):
                operands = [registers[x.op] for x in site.operands]
                results = [registers[x.op] for x in site.results]
                self._calls.append(_Call(site, operands, results, body))

    def recomposed(self, computation: Computation) -> Computation:
        if not self._calls:
            return computation
        readers = computation.consumers()
        position = {node: at for at, node in enumerate(computation.nodes)}
        live = (replace(x, body=[n for n in x.body if n in readers]) for x in self._calls)
        calls = {x.body[-1]: x for x in live if _is_closed(x, readers, position)}
        inside = {node for call in calls.values() for node in call.body}
        emit, new = Builder(), dict[Node, Node]()
        for node in computation.nodes:
            if node in calls:
                new |= _emit_call(emit, calls[node], readers, new)
            elif node not in inside:
                inputs = tuple(map(new.__getitem__, node.inputs))
                new[node] = emit.add(node if inputs == node.inputs else node.reading(inputs))
        return replace(computation, nodes=tuple(emit.nodes))


def _is_closed(
    call: _Call, readers: Mapping[Node, Sequence[Node]], position: Mapping[Node, int]
) -> bool:
    """Whether one node, in the place of the body's last, can stand for the body."""
    body = set(call.body)
    if any(x.primitive.effect or isinstance(x.primitive, Feed | Read) for x in body):
        return False
    reads = {operand for node in body for operand in node.inputs} - body
    if reads != set(call.operands) or not body.issuperset(call.results):
        return False
    last = position[call.body[-1]]
    return all(x in body or position[x] > last for node in body for x in readers[node])


def _emit_call(
    emit: Builder, call: _Call, readers: Mapping[Node, Sequence[Node]], new: Mapping[Node, Node]
) -> dict[Node, Node]:
    """Gives what stands for each node of the body that is read from outside."""
    body = set(call.body)
    escaping = [node for node in call.body if not body.issuperset(readers[node])]
    results = [*call.results, *(x for x in escaping if x not in call.results)]
    inner = Builder()
    inner.origin = emit.origin = call.results[0].origin
    copies = {x: inner(Feed(at, x.type)) for at, x in enumerate(call.operands)}
    for node in call.body:
        copies[node] = inner.add(node.reading(tuple(map(copies.__getitem__, node.inputs))))
    for at, node in enumerate(results):
        inner(Fetch(at), copies[node])
    taken, given = (tuple(x.type for x in nodes) for nodes in (call.operands, results))
    decomposition = Computation(tuple(inner.nodes), taken, given)
    primitive = replace(call.site.primitive, decomposition=decomposition)
    whole = emit(primitive, *map(new.__getitem__, call.operands))
    return {x: emit.result(whole, results.index(x)) for x in escaping}
