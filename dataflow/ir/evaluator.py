"""The NumPy evaluator: what every device, kernel and strategy must agree with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.errors import DataflowError
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Feed, Fetch, Read, Write
from dataflow.primitives.flow import TupleType

_NO_VARIABLES: dict[str, np.ndarray] = {}


@dataclass(frozen=True)
class Outcome:
    fetches: list[np.ndarray]
    writes: dict[str, np.ndarray]


def evaluate_primitive(
    primitive: Primitive, result: TensorType, operands: Sequence[np.ndarray]
) -> np.ndarray:
    # Infinities, NaNs and wrapped integers are results like any other, as they are in a kernel.
    with np.errstate(all="ignore"):
        value = primitive.evaluate(*operands)
        return value if isinstance(result, TupleType) else np.asarray(value, result.dtype.dtype)


def evaluate(
    computation: Computation,
    feeds: Sequence[np.ndarray],
    read: Callable[[str], np.ndarray] = _NO_VARIABLES.__getitem__,
) -> Outcome:
    """Run a computation, placed or not. `read` gives a variable's value by name."""
    outcome = Outcome([np.empty(t.shape, t.dtype.dtype) for t in computation.fetch_types], {})
    last_reader = {operand: node for node in computation.nodes for operand in node.inputs}
    values: dict[Node, np.ndarray] = {}
    for node in computation.nodes:
        operands = [values[operand] for operand in node.inputs]
        match node.primitive:
            case Feed(index=index, region=region):
                values[node] = feeds[index][region.index] if region else feeds[index]
            case Read(variable=name, region=piece):
                values[node] = read(name)[piece.index] if piece else read(name)
            case Fetch(index=index, region=region):
                outcome.fetches[index][region.index if region else ...] = operands[0]
            case Write(variable=name, region=None):
                outcome.writes[name] = np.array(operands[0], order="C")
            case Write(variable=name, region=piece) if piece:
                whole = np.empty(piece.whole(node.type).shape, node.type.dtype.dtype)
                outcome.writes.setdefault(name, whole)[piece.index] = operands[0]
            case primitive:
                try:
                    values[node] = evaluate_primitive(primitive, node.type, operands)
                except DataflowError as error:
                    raise type(error)(f"{node.origin}: {error}") from None
        for operand in node.inputs:
            if last_reader[operand] is node:
                values.pop(operand, None)
    return outcome
