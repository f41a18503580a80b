"""Loops over the rows of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow import dtypes
from dataflow.core.graph import get_default_graph
from dataflow.core.origin import Origin, users_line
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.flow.bodies import LoopBuilder, for_user, op_scope, unplaced
from dataflow.flow.loops import Carried
from dataflow.ops.creation import convert_to_tensor, zeros
from dataflow.primitives import lists
from dataflow.primitives.movement import Concat, SizeOf
from dataflow.primitives.shaping import ExpandDims, Identity, SameShape
from dataflow.support import nest


def map_fn(
    fn: Callable[[Any], Any],
    elems: Any,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: str | None = None,
    fn_output_signature: Any = None,
) -> Any:
    """`fn` of each row of `elems`, stacked. Both may be nested.

    The results' types are found by calling `fn`. If `dtype` gives them, they are checked.
    """
    with op_scope("map_fn", name or "map", elems) as origin:
        _, rows = iterate(lambda _, x: ((), fn(x)), (), elems, origin=origin)
        declared = fn_output_signature if dtype is None else dtype
        if declared is not None:
            types = nest.map_leaves(lambda x: dtypes.as_dtype(getattr(x, "name", x)), declared)
            found = nest.map_leaves(lambda x: x.dtype, rows)
            if nest.flatten(types) != nest.flatten(found):
                raise BadTypeError(f"{origin}: The function gives {found}, not {types}.")
            rows = nest.pack_as(types, nest.flatten(rows))
        return _ended(rows, back_prop)


def scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: str | None = None,
) -> Any:
    """Each value of `state = fn(state, row)` over the rows of `elems`, stacked.

    Both may be nested. With no `initializer`, the first row is the first state.
    """
    with op_scope("scan", name or "scan", elems) as origin:
        first, rest = _first_and_rest(elems, initializer, reverse)
        _, states = iterate(fn, first, rest, reverse=reverse, origin=origin, stacks_state=True)
        if initializer is None:
            pairs = zip(map(ExpandDims(0), nest.flatten(first)), nest.flatten(states), strict=True)
            states = nest.pack_as(first, (Concat(0)(*x[:: -1 if reverse else 1]) for x in pairs))
        return _ended(states, back_prop)


def foldl(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Any:
    """The last value of `state = fn(state, row)`, from the first row of `elems` to the last."""
    return _fold("foldl", fn, elems, initializer, back_prop, name)


def foldr(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: str | None = None,
) -> Any:
    """The last value of `state = fn(state, row)`, from the last row of `elems` to the first."""
    return _fold("foldr", fn, elems, initializer, back_prop, name)


def iterate(
    step: Callable[[Any, Any], Any],
    state: Any,
    elems: Any,
    *,
    reverse: bool = False,
    origin: Origin | None = None,
    stacks_state: bool = False,
) -> tuple[Any, Any]:
    """Run `state, y = step(state, row)` over the rows. Gives the last state, and the ys stacked.

    With `stacks_state`, `step` gives the state alone, and that is also y.
    """
    graph = get_default_graph()
    origin = origin or Origin(graph._scope.prefix[:-1], "scan", *users_line())
    elems = _converted(elems)
    count, rows = _rows(nest.flatten(elems), origin)
    loop = LoopBuilder(graph)
    carried = Carried(loop, origin, state, None)
    with for_user(graph, loop.body):
        with unplaced(graph):
            position = count - 1 - loop.counter if reverse else loop.counter
            taken = [lists.Take(lists.element_of(x._type))(x, position) for x in rows]
        given = step(carried.values, nest.pack_as(elems, taken))
        new, ys = (given, None) if stacks_state else given
        carried.go_on_with(new)
        ys = nest.pack_as(state, loop.body.results[1:]) if stacks_state else ys
        leaves = [convert_to_tensor(y) for y in nest.flatten(ys)]
    for y in leaves:
        so_far = loop.carry(lists.empty(graph, y._type))
        with for_user(graph, loop.body):
            loop.body.results.append(lists.Put()(so_far, position, y))
    lasts = iter(loop.close(count))
    last = carried.ended(lasts)
    # With no rows, only the first state can tell the sizes that are not known now.
    likes = [ExpandDims(0)(x) for x in carried.firsts.values() if stacks_state]
    stacked = [
        lists.Stack(count, y._type)(next(lasts), *likes[at : at + 1]) for at, y in enumerate(leaves)
    ]
    return last, nest.pack_as(ys, stacked)


def _converted(elems: Any) -> Any:
    """A list of plain numbers is one tensor, not a nesting of scalars."""
    if isinstance(elems, list) and not any(hasattr(x, "shape") for x in nest.flatten(elems)):
        return convert_to_tensor(elems)
    return nest.map_leaves(convert_to_tensor, elems)


def _rows(tensors: list[Tensor], origin: Origin) -> tuple[Size, list[Tensor]]:
    lengths = {x._type.shape[0] for x in tensors if x._type.shape} - {None}
    if not tensors or len(lengths) > 1 or any(x._type.shape == () for x in tensors):
        found = ", ".join(str(x._type) for x in tensors) or "nothing"
        raise BadValueError(f"{origin}: `elems` must have equally many rows, but are {found}.")
    sizes = [SizeOf((0,))(x) for x in tensors]
    checks = [SameShape()(zeros([sizes[0]]), zeros([size])) for size in sizes[1:]]
    with tensors[0].graph.control_dependencies(checks):
        return lengths.pop() if lengths else sizes[0], [lists.Unstack()(x) for x in tensors]


def _first_and_rest(elems: Any, initializer: Any, reverse: bool) -> tuple[Any, Any]:
    if initializer is not None:
        return initializer, elems
    elems = _converted(elems)
    first = nest.map_leaves(lambda x: x[-1 if reverse else 0], elems)
    return first, nest.map_leaves(lambda x: x[:-1] if reverse else x[1:], elems)


def _fold(kind: str, fn: Any, elems: Any, initializer: Any, back_prop: bool, name: Any) -> Any:
    reverse = kind == "foldr"
    with op_scope(kind, name or kind, elems) as origin:
        first, rest = _first_and_rest(elems, initializer, reverse)
        last, _ = iterate(lambda *x: (fn(*x), ()), first, rest, reverse=reverse, origin=origin)
        return _ended(last, back_prop)


def _ended(nested: Any, back_prop: bool) -> Any:
    return nested if back_prop else nest.map_leaves(Identity(differentiable=False), nested)
