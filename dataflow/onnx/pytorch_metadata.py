"""What PyTorch's newer exporter records about where a model's initialisers came from.

It stores equal tensors once, and buffers as it does parameters. But the graph's metadata lists the
module's tensors, each node's those that its PyTorch op read, and a folded value's its sources.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

import onnx

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = "pkg.torch.onnx.fx_node"
_SOURCES = "pkg.onnxscript.optimizer.folded_from"
_INPUT = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']+)'", re.MULTILINE)


class Provenance:
    """A "tensor" here is one of the module's, by its name there. Other files have none."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        inputs = _INPUT.findall(_recorded(graph.metadata_props, _SIGNATURE))
        self._graph = graph
        self._by_argument = {argument: tensor for argument, _, tensor in inputs}
        self._parameters = {tensor for _, kind, tensor in inputs if kind == "PARAMETER"}
        tensors = set(self._by_argument.values())
        folded = {
            x.name: set(re.findall("'([^']+)'", _recorded(x.metadata_props, _SOURCES)))
            for x in graph.value_info
        }
        # For each initialiser, the tensors that it is or was computed from.
        self._sources = {
            x.name: {x.name, *folded.get(x.name, ())} & tensors for x in graph.initializer
        }

    def buffers(self) -> set[str]:
        """The initialisers that owe their values to buffers and constants alone."""
        return {name for name, x in self._sources.items() if x and x.isdisjoint(self._parameters)}

    def separate(self) -> None:
        """Give each tensor that was dropped for an equal one an initialiser again."""
        stored = {x.name: x for x in self._graph.initializer}
        present = set().union(*self._sources.values())
        taken = {*stored, *(name for node in self._graph.node for name in node.output)}
        copies: dict[tuple[str, str], str] = {}
        for node in self._graph.node if self._by_argument else ():
            arguments = re.findall(r"%(\w+)", _recorded(node.metadata_props, _CALL))
            read = {self._by_argument[x] for x in arguments if x in self._by_argument}
            for number, old in enumerate(node.input):
                sources = self._sources.get(old, set())
                if len(sources) != 1 or not sources.isdisjoint(read):
                    continue
                if (tensor := _replaced_by(min(sources), read - present)) is None:
                    continue
                if (tensor, old) not in copies:
                    new = tensor if old in sources else f"{tensor}.{old}"
                    while new in taken:
                        new += "_"
                    taken.add(new)
                    copies[tensor, old], self._sources[new] = new, {tensor}
                    self._graph.initializer.append(stored[old])
                    self._graph.initializer[-1].name = new
                node.input[number] = copies[tensor, old]


def _replaced_by(survivor: str, dropped: set[str]) -> str | None:
    """Which of an op's dropped tensors it stands for: the only one, or the one in the same role."""
    if len(dropped) > 1:
        dropped = {x for x in dropped if x.rpartition(".")[2] == survivor.rpartition(".")[2]}
    return next(iter(dropped)) if len(dropped) == 1 else None


def _recorded(metadata: Iterable[onnx.StringStringEntryProto], key: str) -> str:
    return next((entry.value for entry in metadata if entry.key == key), "")
