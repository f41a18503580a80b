"""while_loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.graph import get_default_graph
from dataflow.core.origin import Origin
from dataflow.core.shapes import Size
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.flow.bodies import LoopBuilder, for_user, op_scope, passed_out
from dataflow.flow.branches import as_predicate, nested_alike
from dataflow.flow.tensor_array import TensorArray
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.sizes import as_size
from dataflow.primitives import elementwise
from dataflow.primitives.elementwise import Cast, Elementwise
from dataflow.primitives.flow import Body
from dataflow.primitives.movement import Movement, SizeOf
from dataflow.primitives.shaping import Identity, ShapeOf, Squeeze
from dataflow.primitives.sources import Constant
from dataflow.support import nest

_NO_LIMIT = int(dtypes.int64.max)
# What a bound such as `df.shape(x)[1] - 1` is made of, and how many ops deep it is looked for.
_SHAPE_ARITHMETIC = Constant, Elementwise, Movement, Identity, ShapeOf, SizeOf, Squeeze
_DEEPEST_BOUND = 10


def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Any,
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
    maximum_iterations: Any = None,
    return_same_structure: bool = False,
) -> Any:
    """Replace `loop_vars` by `body(*loop_vars)` while `cond(*loop_vars)`, and give the last.

    They are a list or tuple of tensors, TensorArrays and nestings of those. A tensor keeps its
    shape, but for the sizes that are None in it or in `shape_invariants`. An iteration sees the
    assignments of the one before.
    """
    with op_scope("while_loop", name or "while", _tensors(nest.flatten(loop_vars))) as origin:
        graph = get_default_graph()
        if not callable(cond) or not callable(body):
            raise BadTypeError(f"{origin}: `cond` and `body` are functions.")
        if not isinstance(loop_vars, list | tuple):
            loop_vars, shape_invariants = [loop_vars], shape_invariants and [shape_invariants]
        if not nest.flatten(loop_vars):
            raise BadValueError(f"{origin}: There are no `loop_vars`.")
        loop = LoopBuilder(graph)
        carried = Carried(loop, origin, loop_vars, shape_invariants)
        with for_user(graph, loop.body):
            test = passed_out(as_predicate(cond(*carried.values), origin))
            given = body(*carried.values)
            if len(loop_vars) == 1 and not nested_alike(loop_vars, given):
                given = [given]
            carried.go_on_with(given)
        most = _NO_LIMIT if maximum_iterations is None else as_size(maximum_iterations)
        if (count := _count(loop.body, test, carried.firsts)) is None:
            lasts = loop.close(most, test)
        else:
            lasts = loop.close(as_size(elementwise.minimum(count, _as_tensor(most, count))))
        result = carried.ended(iter(lasts), back_prop)
    return result[0] if len(result) == 1 and not return_same_structure else result


class Carried:
    """Nested values that a loop carries. `values` are those that its body begins with."""

    def __init__(self, loop: LoopBuilder, origin: Origin, nested: Any, invariants: Any) -> None:
        self._loop, self._origin, self._nested = loop, origin, nested
        leaves = [
            x if isinstance(x, TensorArray) else convert_to_tensor(x) for x in nest.flatten(nested)
        ]
        self.firsts: dict[Tensor, Tensor] = {}
        misfit = BadValueError(f"{origin}: `shape_invariants` must be nested as `loop_vars` are.")
        allowed = None if invariants is None else nest.paired(nested, invariants, lambda _: misfit)
        self._leaves: list[Any] = []
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, TensorArray):
                self._leaves.append(leaf._with([loop.carry(part) for part in leaf._parts]))
                continue
            shape = leaf._type.shape if allowed is None else shapes.as_shape(allowed[number][1])
            self._fit(number, shape, leaf)
            self._leaves.append(loop.carry(leaf, leaf._type.with_shape(shape)))
            self.firsts[self._leaves[-1]] = leaf
        self.values = nest.pack_as(nested, self._leaves)

    def go_on_with(self, given: Any) -> None:
        """Inside the body: make these the next iteration's values."""
        if not nested_alike(self._nested, given):
            raise BadValueError(
                f"{self._origin}: The body must give values nested as those that it takes. It "
                f"takes {self.values}, and gives {given!r:.200}."
            )
        results = self._loop.body.results
        for number, new in enumerate(nest.flatten(given)):
            old = self._leaves[number]
            typed = isinstance(new, Tensor | TensorArray | IndexedSlices)
            is_array = isinstance(old, TensorArray)
            if isinstance(new, TensorArray) != is_array or (typed and new.dtype is not old.dtype):
                raise BadTypeError(
                    f"{self._origin}: Value {number} enters the body as {old}, but leaves as {new}."
                )
            if is_array:
                results += map(passed_out, new._parts)
                self._leaves[number] = old._with(old._parts, new._element.shape)
            else:
                results.append(passed_out(convert_to_tensor(new, old.dtype)))
                self._fit(number, old._type.shape, results[-1])

    def ended(self, lasts: Iterator[Tensor], differentiable: bool = True) -> Any:
        """The values after the loop, given what `LoopBuilder.close` gave."""
        if not differentiable:
            lasts = map(Identity(differentiable=False), lasts)
        leaves = [
            x._with([next(lasts) for _ in x._parts]) if isinstance(x, TensorArray) else next(lasts)
            for x in self._leaves
        ]
        return nest.pack_as(self._nested, leaves)

    def _fit(self, number: int, shape: Any, tensor: Tensor) -> None:
        try:
            shapes.merge(shape, tensor._type.shape)
        except BadValueError as error:
            advice = " For a size that changes, put None in `shape_invariants`."
            raise BadValueError(
                f"{self._origin}: Value {number} must keep its shape. {error}"
                + advice * (self._origin.kind == "while_loop")
            ) from None


def _tensors(leaves: Sequence[Any]) -> list[Any]:
    return [x._items if isinstance(x, TensorArray) else x for x in leaves]


def _as_tensor(size: Size, like: Tensor) -> Tensor:
    return size if isinstance(size, Tensor) else like._like(size)


def _count(body: Body, test: Tensor, firsts: dict[Tensor, Tensor]) -> Tensor | None:
    """The number of iterations, if the loop adds one to an integer until that reaches a bound."""
    comparison = _through_identities(test).op
    compare = comparison._primitive
    if compare not in (elementwise.less, elementwise.less_equal) or comparison.control_inputs:
        return None
    index, bound = comparison.inputs
    if index not in firsts or not index.dtype.is_integer or index.dtype.is_unsigned:
        return None
    if index._type.shape != () or bound._type.shape != ():
        return None
    step = _through_identities(body.results[body.parameters.index(index)], ordered=True).op
    if step._primitive is not elementwise.add or index not in step.inputs:
        return None
    one = step.inputs[step.inputs[0] is index].op
    if not isinstance(one._primitive, Constant) or one._primitive.value.tolist() != 1:
        return None
    if (outside := _hoisted(bound, body, _DEEPEST_BOUND)) is None:
        return None
    one._was_folded = True
    # Whatever the step waits for must run, whether or not the index is used.
    body.effects.append(body.results[body.parameters.index(index)].op)
    wide = Cast(dtypes.int64)
    return wide(outside) - wide(firsts[index]) + int(compare is elementwise.less_equal)


def _through_identities(tensor: Tensor, ordered: bool = False) -> Tensor:
    while type(tensor.op._primitive) is Identity and (ordered or not tensor.op.control_inputs):
        if tensor.op._body is not tensor.op.inputs[0].op._body:
            break
        tensor = tensor.op.inputs[0]
    return tensor


def _hoisted(tensor: Tensor, body: Body, depth: int) -> Tensor | None:
    """The same value, built outside the body, if it is mere arithmetic on what is there."""
    op = tensor.op
    if op._body is not body:
        return tensor
    if not depth or op.control_inputs or not isinstance(op._primitive, _SHAPE_ARITHMETIC):
        return None
    outside = {x: _hoisted(x, body, depth - 1) for x in op._primitive.needs(op)}
    known = {x: copy for x, copy in outside.items() if copy is not None}
    if len(known) < len(outside):
        return None
    return op.graph._add(op._primitive.map_sizes(known.__getitem__), [known[x] for x in op.inputs])
