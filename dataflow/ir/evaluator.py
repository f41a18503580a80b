"""The NumPy evaluator: what every device, kernel and strategy must agree with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.errors import DataflowError
from dataflow.ir.control import Choose, Last, Limit, Merge, OfLoop, Region, arm_of
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.regions import Nest, has_blocks, nested_order, regions_of
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Feed, Fetch, Read, Write
from dataflow.primitives.flow import TupleType

_NO_VARIABLES: dict[str, np.ndarray] = {}
_BFLOAT16 = dtypes.bfloat16.as_numpy_dtype


@dataclass(frozen=True)
class Outcome:
    fetches: list[np.ndarray]
    writes: dict[str, np.ndarray]


def evaluate_primitive(
    primitive: Primitive, result: TensorType, operands: Sequence[np.ndarray]
) -> np.ndarray:
    if any(map(_is_bfloat16, operands)) and _computes(primitive, result, operands):
        operands = [x.astype(np.float32) if _is_bfloat16(x) else x for x in operands]
    # Infinities, NaNs and wrapped integers are results like any other, as they are in a kernel.
    with np.errstate(all="ignore"):
        value = primitive.evaluate(*operands)
        return value if isinstance(result, TupleType) else np.asarray(value, result.dtype.dtype)


def _is_bfloat16(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.type is _BFLOAT16


def _computes(primitive: Primitive, result: TensorType, operands: Sequence[np.ndarray]) -> bool:
    """NumPy and SciPy know little of bfloat16, so such a primitive gets float32, as in a kernel."""
    if primitive.host_only or primitive.in_driver or isinstance(result, TupleType):
        return False
    types = (TensorType(dtypes.as_dtype(x.dtype), x.shape) for x in operands)
    return not (primitive.effect or primitive.multiplicands) and primitive.flops(result, *types) > 0


def evaluate(
    computation: Computation,
    feeds: Sequence[np.ndarray],
    read: Callable[[str], np.ndarray] = _NO_VARIABLES.__getitem__,
) -> Outcome:
    """Run a computation, placed or not. `read` gives a variable's value by name."""
    evaluation = _Evaluation(computation, feeds, read)
    if has_blocks(computation.nodes):
        evaluation.with_blocks()
    else:
        evaluation.straight()
    return evaluation.outcome


class _Evaluation:
    def __init__(
        self,
        computation: Computation,
        feeds: Sequence[np.ndarray],
        read: Callable[[str], np.ndarray],
    ) -> None:
        self._nodes, self._feeds, self._read = computation.nodes, feeds, read
        fetches = [np.empty(type.shape, type.dtype.dtype) for type in computation.fetch_types]
        self.outcome = Outcome(fetches, {})
        self._values: dict[Node, np.ndarray] = {}
        self._regions: Mapping[Node, Region] = {}
        self._arms: dict[int, int] = {}

    def straight(self) -> None:
        last_reader = {operand: node for node in self._nodes for operand in node.inputs}
        for node in self._nodes:
            self._compute(node)
            for operand in node.inputs:
                if last_reader[operand] is node:
                    self._values.pop(operand, None)

    def with_blocks(self) -> None:
        number = {node: at for at, node in enumerate(self._nodes)}
        needs = [{number[x] for x in node.inputs} for node in self._nodes]
        self._regions = regions_of(self._nodes)
        self._block(nested_order(self._nodes, self._regions, needs))

    def _is_taken(self, region: Region) -> bool:
        return all(x.arm is None or self._arms[x.number] == x.arm for x in region)

    def _block(self, items: Sequence[int | Nest]) -> None:
        values = self._values
        for item in items:
            if isinstance(item, Nest):
                self._loop(item)
                continue
            node = self._nodes[item]
            if isinstance(node.primitive, OfLoop) or not self._is_taken(
                self._regions.get(node, ())
            ):
                continue
            match node.primitive:
                case Choose(number=number, count=count):
                    self._arms[number] = arm_of(values[node.inputs[0]], count)
                case Merge(number=number):
                    values[node] = values[node.inputs[self._arms[number]]]
                case _:
                    self._compute(node)

    def _loop(self, nest: Nest) -> None:
        values, own = self._values, [self._nodes[x] for x in nest.items if isinstance(x, int)]
        limit, loop = next((x, x.primitive) for x in own if isinstance(x.primitive, Limit))
        if not self._is_taken(loop.region):
            return
        lasts = [node for node in own if isinstance(node.primitive, Last)]
        for carried in (last.inputs[0] for last in lasts):
            blank = np.zeros(carried.type.shape, carried.type.dtype.dtype)
            values[carried] = values[carried.inputs[0]] if carried.inputs else blank
        for _ in range(values[limit.inputs[0]].item()):
            self._block(nest.items)
            if not self._arms.get(loop.number, 1):
                break
            values.update({last.inputs[0]: values[last.inputs[1]] for last in lasts})
        values.update({last: values[last.inputs[0]] for last in lasts})

    def _compute(self, node: Node) -> None:
        values, outcome = self._values, self.outcome
        operands = [values[operand] for operand in node.inputs]
        match node.primitive:
            case Feed(index=index, region=region):
                values[node] = self._feeds[index][region.index] if region else self._feeds[index]
            case Read(variable=name, region=piece):
                values[node] = self._read(name)[piece.index] if piece else self._read(name)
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
