"""Records an operator as its decomposition, which is traced once for each kind of operands."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.fx import Node
from torch.fx.node import map_arg

from dataflow.torch import internals
from dataflow.torch.capture.shapes import kind_of
from dataflow.torch.capture.traced import Memory, Meta, Value, mapped
from dataflow.torch.convert import decompositions

if TYPE_CHECKING:
    from dataflow.torch.capture.recorder import Recorder


@dataclass(frozen=True)
class _Expansion:
    """A decomposition's nodes, to copy for other operands of the same kind."""

    operands: list[Node]
    nodes: list[Node]
    results: Any


class Expansions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._decompositions = recorder, decompositions()
        self._known: dict[Hashable, _Expansion] = {}

    def results(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """NotImplemented if the operator stays whole."""
        if operator not in self._decompositions:
            return NotImplemented
        recorder, own = self._recorder, partial(_own, self._recorder)
        given = mapped(own, (args, kwargs))
        operands: list[Any] = [x.node for x in internals.tree_leaves(given) if isinstance(x, Value)]
        key = kind_of((operator, given)), tuple(map(operands.index, operands))
        if known := self._known.get(key):
            nodes = dict(zip(known.operands, operands, strict=True))
            for node in known.nodes:
                copies = map_arg((node.args, node.kwargs), lambda x: nodes.get(x, x))
                nodes[node] = recorder.emit(node.target, *copies, node.meta["val"])
            return mapped(partial(_with_node, nodes), known.results)
        first, before = len(recorder.emitted), (recorder.draws, recorder.shapes.unknown)
        results = recorder.through(self._decompositions[operator], *given)
        if results is NotImplemented:
            return results
        results = mapped(own, mapped(recorder.value_of, results))
        if len(operator._schema.returns) > 1:
            results = tuple(results)
        # A node that draws, or that has a size of its own, cannot be copied.
        if before == (recorder.draws, recorder.shapes.unknown):
            # A later `view` may rely on the strides that the operator itself gives.
            results = _laid_out(results, recorder.shapes.of(operator, args, kwargs, False))
            self._known[key] = _Expansion(operands, recorder.emitted[first:], mapped(own, results))
        return results


def _own(recorder: Recorder, item: Any) -> Any:
    return Value(item.meta, Memory(), recorder.read(item)) if isinstance(item, Value) else item


def _with_node(nodes: dict[Node, Node], item: Any) -> Any:
    if not isinstance(item, Value):
        return item
    assert item.node is not None
    return Value(item.meta, Memory(), nodes.get(item.node, item.node))


def _laid_out(results: Any, metas: Any) -> Any:
    if isinstance(results, list | tuple) and metas is not None:
        return type(results)(map(_laid_out, results, metas))
    if isinstance(results, Value) and isinstance(metas, Meta):
        ours = results.meta
        if (ours.dtype, len(ours.shape)) == (metas.dtype, len(metas.shape)):
            results.meta = metas
    return results
