"""Inputs that a graph only lengthens and returns, as a decoder does its keys and values.

Each stays on the devices, in a buffer with room to grow. A call fetches only the new rows, and
joins them to its input on the host. So the result is an ordinary tensor, and if it comes back
unwritten as the next call's input, nothing need be sent.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from dataflow.errors import DataflowError
from dataflow.support import switches
from dataflow.torch import internals
from dataflow.torch.backend.nodes import example
from dataflow.torch.capture.traced import key_of
from dataflow.torch.functions import function
from dataflow.torch.state import cells
from dataflow.torch.state.cells import Geometry

# Each new capacity takes a trace and a plan, so the first is generous within these bounds.
_FIRST_ROWS = 2048
_FIRST_BYTES = 64 << 20
# The shapes of batch whose buffers are kept.
_KEPT_SHAPES = 4


@dataclass(frozen=True, eq=False)
class Growing:
    """`node` is `cat([placeholder, rows], axis)`."""

    node: Node
    placeholder: Node
    rows: Node
    axis: int
    # The index of the longer tensor among the graph's results.
    result: int


def growing_inputs(results: Sequence[Node], tensors: Mapping[int, Node]) -> dict[int, Growing]:
    """By their positions among the inputs, those that the graph lengthens."""
    if not switches.enabled("resident_caches"):
        return {}
    positions = {node: at for at, node in tensors.items()}
    found = {}
    for index, node in enumerate(results):
        if node.target not in (torch.cat, torch.concat) or not node.args:
            continue
        given: Sequence[Any] = node.args
        parts, *rest = given
        if not isinstance(parts, Sequence) or len(parts) != 2 or parts[0] not in positions:
            continue
        old, rows, whole = map(example, (*parts, node))
        axis = rest[0] if rest else node.kwargs.get("dim", node.kwargs.get("axis", 0))
        if (
            len({(x.dim(), x.dtype) for x in (old, rows, whole)}) == 1
            and isinstance(axis, int)
            and isinstance(old.shape[axis], torch.SymInt)
            and all(map(internals.is_unwritten, (old, whole)))
        ):
            found[positions[parts[0]]] = Growing(
                node, parts[0], parts[1], axis % whole.dim(), index
            )
    return found


class _Full(DataflowError):
    """A trace has found that its call needs buffers of `rows`."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


class Caches:
    def __init__(self, growing: Mapping[int, Growing], options: dict[str, Any]) -> None:
        self._growing = growing
        self.by_node = {each.node: each for each in growing.values()}
        # By their capacity and the shapes of their rows.
        self._buffers: dict[tuple[Any, ...], dict[Growing, torch.Tensor]] = {}
        self._key: tuple[Any, ...] = ()
        # The last call's results. The buffers in use hold just those.
        self._last: list[weakref.ref[torch.Tensor]] = []
        self._shapes: list[torch.Size] = []
        self._upload = function(self._write, **options)

    def run(self, inputs: Sequence[Any], graph: Callable[..., list[Any]]) -> list[Any] | None:
        """The graph's outputs, given a function that gives `packed` rows after the others.

        None if the inputs have unlike lengths.
        """
        given = {each: inputs[at] for at, each in self._growing.items()}
        if len(lengths := {x.shape[each.axis] for each, x in given.items()}) > 1:
            return None
        (length,) = lengths
        last, self._last = self._last, []
        is_there = (
            len(last) == len(given)
            and all(map(operator.is_, map(operator.call, last), given.values()))
            and [x.shape for x in given.values()] == self._shapes
            and all(map(internals.is_copy_on_write, given.values()))
        )
        # Seeing to it here saves a trace that would only find the buffers full.
        if not is_there or length == self._key[0]:
            self._load(given, length + 1)
        while True:
            try:
                # The length is an empty tensor's, so that a trace takes it as a size that varies.
                outputs = graph(length=torch.empty(0, length), layout=str(self._key))
                break
            except _Full as full:
                self._load(given, full.rows)
        for (each, x), rows in zip(given.items(), outputs.pop(), strict=True):
            outputs[each.result] = torch.cat([x, rows], each.axis)
            internals.make_copy_on_write(outputs[each.result])
        self._last = [weakref.ref(outputs[each.result]) for each in given]
        self._shapes = [outputs[each.result].shape for each in given]
        return outputs

    def past(self, length: Any) -> dict[Node, torch.Tensor]:
        """While tracing, what stands for each input."""
        buffers = self._buffers[self._key].items()
        return {each.placeholder: buffer.narrow(each.axis, 0, length) for each, buffer in buffers}

    def appended(self, each: Growing, length: Any, rows: torch.Tensor) -> torch.Tensor:
        """While tracing, writes the new rows, and gives the whole from where it lies."""
        buffer, end = self._buffers[self._key][each], length + rows.shape[each.axis]
        if end > self._key[0]:
            raise _Full(int(end))
        buffer.index_copy_(each.axis, torch.arange(length, end), rows)
        return buffer.narrow(each.axis, 0, end).contiguous()

    def packed(self, new_rows: Mapping[Node, torch.Tensor]) -> Any:
        """While tracing, the rows in order: as one tensor if they can be, which is one fetch."""
        rows = [new_rows[each.node] for each in self._growing.values()]
        kinds = {(x.dtype, *map(key_of, x.shape)) for x in rows}
        return torch.stack(rows) if len(kinds) == 1 else rows

    def _load(self, given: Mapping[Growing, torch.Tensor], needed: int) -> None:
        shapes = {each: _resized(x.shape, each.axis, 1) for each, x in given.items()}
        rows = tuple(shapes.values())
        key = next((x for x in self._buffers if x[1] == rows), (0, rows))
        buffers = self._buffers.pop(key, {})
        if key[0] < needed:
            row_bytes = sum(math.prod(shapes[each]) * x.itemsize for each, x in given.items())
            key = max(2 * needed, min(_FIRST_ROWS, _FIRST_BYTES // max(row_bytes, 1))), rows
            for each, x in given.items():
                shape = _resized(x.shape, each.axis, key[0])
                buffers[each] = cells.blank(Geometry.of(x.new_empty(shape, device="meta")))
        self._key, self._buffers[key] = key, buffers
        if len(self._buffers) > _KEPT_SHAPES:
            del self._buffers[next(iter(self._buffers))]
        # A first trace would take four axes for an image's, and fix the length.
        flat = [x.detach().reshape(_around(x.shape, each.axis)) for each, x in given.items()]
        self._upload(*flat, layout=str(key))

    def _write(self, *given: torch.Tensor, layout: str) -> None:
        for (each, buffer), rows in zip(self._buffers[self._key].items(), given, strict=True):
            shaped = rows.reshape(_resized(buffer.shape, each.axis, rows.shape[1]))
            buffer.index_copy_(each.axis, torch.arange(rows.shape[1]), shaped)


def _around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return *shape[:axis], size, *shape[axis + 1 :]
