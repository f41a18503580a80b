"""Inputs that a graph only lengthens and returns, as a decoder does its keys and values.

Each stays on the devices, in a buffer with room to grow. A call fetches only the new rows, and
joins them to its input on the host. So the result is an ordinary tensor, and if it comes back
unwritten as the next call's input, nothing need be sent.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from dataflow.support import switches
from dataflow.torch import internals
from dataflow.torch.backend.nodes import example
from dataflow.torch.functions import Function
from dataflow.torch.state import cells
from dataflow.torch.state.cells import Geometry

# Each new capacity takes a trace and a plan, so the first is generous within these bounds.
_FIRST_ROWS = 2048
_FIRST_BYTES = 64 << 20
# The shapes of batch whose buffers are kept.
_KEPT_SHAPES = 4


@dataclass(frozen=True)
class Growing:
    placeholder: Node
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
        parts, *rest = node.args
        if not isinstance(parts, Sequence) or parts[0] not in positions:
            continue
        old, new = example(parts[0]), example(node)
        axis = rest[0] if rest else node.kwargs.get("dim", node.kwargs.get("axis", 0))
        if (
            (old.dim(), old.dtype) == (new.dim(), new.dtype)
            and isinstance(axis, int)
            and isinstance(old.shape[axis], torch.SymInt)
            and all(map(internals.is_unwritten, (old, new)))
        ):
            found[positions[parts[0]]] = Growing(parts[0], axis % new.dim(), index)
    return found


class Caches:
    def __init__(self, growing: Mapping[int, Growing], options: dict[str, Any]) -> None:
        self._growing = growing
        self._buffers: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        # The key of the buffers in use, which hold the last call's results and no more.
        self._key: tuple[Any, ...] = ()
        self._length = 0
        self._last: list[weakref.ref[torch.Tensor]] = []
        # The most rows that one call has added.
        self._step = 1
        self._upload = Function(self._write, options)

    def load(self, inputs: Sequence[Any]) -> bool:
        """Puts the inputs in the buffers, unless they are there. False if they cannot be."""
        given = [inputs[at] for at in self._growing]
        last, self._last = self._last, []
        lengths = {
            x.shape[each.axis] for x, each in zip(given, self._growing.values(), strict=True)
        }
        if len(lengths) > 1:
            return False
        (length,) = lengths
        is_there = (
            length == self._length
            and len(last) == len(given)
            and all(map(operator.is_, map(operator.call, last), given))
            and all(map(internals.is_copy_on_write, given))
        )
        if not is_there or length + self._step > self._key[0]:
            self._length = length
            self._allocate(given)
            self._upload(*(x.detach() for x in given), layout=str(self._key))
        return True

    def feeds(self) -> dict[str, Any]:
        """The length is an empty tensor's, so that a trace takes it as a size that varies."""
        return {"length": torch.empty(0, self._length), "layout": str(self._key)}

    def views(self, length: torch.Tensor, layout: str) -> dict[Node, torch.Tensor]:
        """While tracing, what stands for each input."""
        pairs = zip(self._growing.values(), self._buffers[self._key], strict=True)
        return {x.placeholder: buffer.narrow(x.axis, 0, length.shape[1]) for x, buffer in pairs}

    def append(self, outputs: list[Any], length: torch.Tensor, layout: str) -> list[Any]:
        """While tracing, stores the new rows, and gives them in place of the longer tensors."""
        start, capacity = length.shape[1], self._key[0]
        for each, buffer in zip(self._growing.values(), self._buffers[self._key], strict=True):
            whole = outputs[each.result]
            rows = outputs[each.result] = whole.narrow(
                each.axis, start, whole.shape[each.axis] - start
            )
            # Rows that do not fit are lost, and `extend` then knows that the buffers are no use.
            positions = torch.arange(start, whole.shape[each.axis]).clamp(max=capacity - 1)
            buffer.index_copy_(each.axis, positions, rows)
        return outputs

    def extend(self, inputs: Sequence[Any], outputs: list[Any]) -> list[Any]:
        """Makes whole tensors of the new rows among a run's outputs."""
        joined = []
        for at, each in self._growing.items():
            joined.append(torch.cat([inputs[at], outputs[each.result]], each.axis))
            outputs[each.result] = joined[-1]
            internals.make_copy_on_write(joined[-1])
        lengths = {
            x.shape[each.axis] for x, each in zip(joined, self._growing.values(), strict=True)
        }
        self._step, self._length = max(self._step, max(lengths) - self._length), max(lengths)
        if len(lengths) == 1 and self._length <= self._key[0]:
            self._last = list(map(weakref.ref, joined))
        return outputs

    def _allocate(self, given: Sequence[torch.Tensor]) -> None:
        pairs = list(zip(given, self._growing.values(), strict=True))
        rows = tuple((*x.shape[: each.axis], *x.shape[each.axis + 1 :]) for x, each in pairs)
        needed = self._length + self._step
        key = next((x for x in self._buffers if x[1] == rows), (0, rows))
        buffers = self._buffers.pop(key, [])
        if key[0] < needed:
            row_bytes = sum(math.prod(row) * x.itemsize for row, x in zip(rows, given, strict=True))
            capacity = max(2 * needed, min(_FIRST_ROWS, _FIRST_BYTES // max(row_bytes, 1)))
            key, buffers = (capacity, rows), []
            for x, each in pairs:
                shape = (*x.shape[: each.axis], capacity, *x.shape[each.axis + 1 :])
                layout = torch.empty(shape, dtype=x.dtype, device="meta")
                buffers.append(cells.blank(Geometry.of(layout)))
        self._key, self._buffers[key] = key, buffers
        if len(self._buffers) > _KEPT_SHAPES:
            del self._buffers[next(iter(self._buffers))]

    def _write(self, *given: torch.Tensor, layout: str) -> None:
        buffers = self._buffers[self._key]
        for each, buffer, rows in zip(self._growing.values(), buffers, given, strict=True):
            buffer.index_copy_(each.axis, torch.arange(rows.shape[each.axis]), rows)
