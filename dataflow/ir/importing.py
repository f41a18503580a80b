"""Makes a Computation of the nodes that an importer has built, with no Graph behind them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from dataflow.core.shapes import TensorType
from dataflow.errors import BadValueError
from dataflow.ir.nodes import Computation, Node, UserOp
from dataflow.primitives.boundary import Feed, Fetch


def computation_of(nodes: Sequence[Node], batched_feeds: Collection[int] = ()) -> Computation:
    """Nodes whose origins have one name are one op, which is placed and reported as a whole."""
    feed_types, fetch_types = _numbered(nodes, Feed), _numbered(nodes, Fetch)
    ops: dict[str, UserOp] = {}
    for node in nodes:
        name = node.origin.name
        inputs = dict.fromkeys(ops[name].inputs if name in ops else ())
        inputs.update((x.origin.name, None) for x in node.inputs if x.origin.name != name)
        ops[name] = UserOp(node.origin, node.type, tuple(inputs))
    return Computation((), feed_types, fetch_types, frozenset(batched_feeds), ops).with_nodes(nodes)


def _numbered(nodes: Sequence[Node], kind: type[Feed | Fetch]) -> tuple[TensorType, ...]:
    found = [(x.primitive.index, x.type) for x in nodes if isinstance(x.primitive, kind)]
    if (numbers := sorted(index for index, _ in found)) != list(range(len(found))):
        raise BadValueError(f"{kind.__name__} nodes are numbered 0, 1, 2 and so on, not {numbers}.")
    return tuple(map(dict(found).__getitem__, numbers))
