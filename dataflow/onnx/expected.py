"""The shapes that values have in an ordinary run, where their types do not tell.

`offsets[i:i + 1]` has one element unless it runs past the end, so its length is unknown, and as
data it must stay so. But a converter needs the length of a list of sizes, bounds or axes. It takes
the expected one, and a run in which the list has another fails.
"""

from __future__ import annotations

from dataflow.core.shapes import Shape, TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError

# A list is a few ops away from the slices that it is made of.
_DEEPEST = 12


class _Expected(dict[Tensor, TensorType]):
    """Of the tensors that `expect` was told about."""


def expect(x: Tensor, shape: Shape) -> None:
    if not x._type.is_fixed and (type := x._type.with_shape(shape)).is_fixed:
        x.graph._attached(_Expected).setdefault(x, type)


def expected_type(root: Tensor) -> TensorType:
    found: dict[Tensor, TensorType] = {}
    noted = root.graph._attached(_Expected)

    def of(x: Tensor, depth: int) -> TensorType:
        if x._type.is_fixed or x in noted or not depth:
            return noted.get(x, x._type)
        if x not in found:
            found[x] = _inferred(x, [of(operand, depth - 1) for operand in x.op.inputs])
        return found[x]

    return of(root, _DEEPEST)


def _inferred(x: Tensor, operands: list[TensorType]) -> TensorType:
    if operands == [operand._type for operand in x.op.inputs]:
        return x._type
    try:
        return x.op._primitive.infer(*operands)
    except BadValueError:
        return x._type
