"""Choices made while running. Only the branch that is taken runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.graph import Graph, get_default_graph
from dataflow.core.origin import Origin
from dataflow.core.shapes import TensorType, either_shape
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Operation, Tensor
from dataflow.errors import BadTypeError, BadValueError, InvalidArgumentError
from dataflow.flow.bodies import for_user, op_scope, open_body, output, own, passed_out
from dataflow.flow.tensor_array import TensorArray
from dataflow.ops.creation import constant, convert_to_tensor
from dataflow.primitives.boundary import Check
from dataflow.primitives.elementwise import Cast, add, select
from dataflow.primitives.flow import Body, Result, Switch
from dataflow.primitives.shaping import Identity
from dataflow.support import nest

Branch = Callable[[], Any]


def cond(
    pred: Any,
    true_fn: Branch | None = None,
    false_fn: Branch | None = None,
    strict: bool = False,
    name: str | None = None,
    fn1: Branch | None = None,
    fn2: Branch | None = None,
) -> Any:
    """What `true_fn()` gives if `pred` is true, and otherwise what `false_fn()` gives.

    Each function is called once, now, to build its ops. Those run only if their branch is taken;
    ops built outside the functions run either way.
    """
    with op_scope("cond", name or "cond", pred) as origin:
        choice = _Choice(origin, strict)
        selector = as_predicate(pred, origin)
        if_true = choice.branch(fn1 if true_fn is None else true_fn, "true")
        if_false = choice.branch(fn2 if false_fn is None else false_fn, "false")
        return choice.between(selector, [if_false, if_true])


def switch_case(
    branch_index: Any,
    branch_fns: Sequence[Any] | Mapping[int, Branch],
    default: Branch | None = None,
    name: str = "switch_case",
) -> Any:
    """What function number `branch_index` gives; failing that, `default` or else the last."""
    with op_scope("switch_case", name, branch_index) as origin:
        choice = _Choice(origin, strict=True)
        listed: Any = branch_fns.items() if isinstance(branch_fns, Mapping) else branch_fns
        pairs: Any = [x if isinstance(x, tuple) else (at, x) for at, x in enumerate(listed)]
        if not pairs or sorted(number for number, _ in pairs) != list(range(len(pairs))):
            raise BadValueError(f"{origin}: The branches are numbered from 0, with no gap.")
        selector = convert_to_tensor(branch_index)
        if not selector.dtype.is_integer:
            raise BadTypeError(f"{origin}: `branch_index` is an integer, not {selector}.")
        built = [choice.branch(dict(pairs)[at], f"branch{at}") for at in range(len(pairs))]
        if default is not None:
            built.append(choice.branch(default, "default"))
        return choice.between(selector, built)


def case(
    pred_fn_pairs: Any,
    default: Branch | None = None,
    exclusive: bool = False,
    strict: bool = False,
    name: str = "case",
) -> Any:
    """What the function of the first true predicate gives, or else what `default` gives.

    It is an error if none is true and there is no default, or if several are and it is `exclusive`.
    """
    pairs = list(pred_fn_pairs.items() if isinstance(pred_fn_pairs, Mapping) else pred_fn_pairs)
    if not pairs or not all(isinstance(x, tuple | list) and len(x) == 2 for x in pairs):
        raise BadTypeError("`case` takes pairs of a predicate and a function, at least one.")
    with op_scope("case", name, [pred for pred, _ in pairs]) as origin:
        choice, graph = _Choice(origin, strict), get_default_graph()
        predicates = [as_predicate(pred, origin) for pred, _ in pairs]
        selector = constant(len(pairs))
        for number in reversed(range(len(pairs))):
            selector = select(predicates[number], number, selector)
        if exclusive or default is None:
            count = reduce(add, map(Cast(dtypes.int32), predicates))
            check = CheckCases(int(default is None), 1 if exclusive else len(pairs))
            with graph._within(function="case"), graph.control_dependencies([check(count)]):
                selector = Identity()(selector)
        built = [choice.branch(fn, f"branch{at}") for at, (_, fn) in enumerate(pairs)]
        if default is not None:
            built.append(choice.branch(default, "default"))
        return choice.between(selector, built)


@dataclass(frozen=True)
class CheckCases(Check):
    fewest: int
    most: int

    def evaluate(self, *operands: np.ndarray) -> bool:
        count = operands[0].item()
        if count < self.fewest:
            raise InvalidArgumentError("No predicate is true, and there is no default.")
        if count > self.most:
            raise InvalidArgumentError(f"{count} predicates are true, but they are exclusive.")
        return True


def as_predicate(value: Any, origin: Origin) -> Tensor:
    pred = convert_to_tensor(value)
    shape = pred._type.shape or ()
    if pred.dtype is not dtypes.bool or not set(shape) <= {1, None}:
        error = BadValueError if pred.dtype is dtypes.bool else BadTypeError
        raise error(f"{origin}: A predicate is one bool, but this is {pred._type}.")
    return pred


def nested_alike(a: Any, b: Any) -> bool:
    """Lists and tuples count as the same."""

    def loosely(x: Any, depth: int = 0) -> Any:
        if isinstance(x, Mapping):
            return {key: loosely(item, nest.deeper(depth)) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return [loosely(item, nest.deeper(depth)) for item in x]
        return None

    return bool(loosely(a) == loosely(b))


@dataclass
class _Choice:
    origin: Origin
    strict: bool
    graph: Graph = field(default_factory=get_default_graph)

    def branch(self, function: Any, name: str) -> tuple[Body, Any]:
        if not callable(function):
            raise BadTypeError(f"{self.origin}: A branch is a function, not {function!r:.80}.")
        body = open_body(self.graph)
        with for_user(self.graph, body), self.graph.name_scope(name):
            given = function()
        if not self.strict and isinstance(given, list | tuple) and len(given) == 1:
            given = given if hasattr(given, "_fields") else given[0]
        return body, given

    def between(self, selector: Tensor, built: Sequence[tuple[Body, Any]]) -> Any:
        bodies, given = zip(*built, strict=True)
        if not all(nested_alike(given[0], other) for other in given):
            found = " and ".join(dict.fromkeys(str(nest.map_leaves(_kind, x)) for x in given))
            raise BadValueError(f"{self.origin}: The branches give different structures: {found}.")
        columns = list(zip(*map(nest.flatten, given), strict=True))
        types = [self._results(bodies, leaves) for leaves in columns]
        owner = own(self.graph, Switch(bodies), [selector])
        self.graph._rename(owner, owner.name, self.origin.kind)
        numbered = enumerate(type for each in types for type in each)
        tensors = (output(owner, Result(number, type)) for number, type in numbered)
        leaves = [
            _rebuilt(column, [next(tensors) for _ in each])
            for column, each in zip(columns, types, strict=True)
        ]
        return nest.pack_as(given[-1], leaves)

    def _results(self, bodies: Sequence[Body], leaves: Sequence[Any]) -> list[TensorType]:
        """Add to each body's results the tensors of its leaf, and give their common types."""
        typed = (x.dtype for x in leaves if isinstance(x, Tensor | IndexedSlices))
        dtype, rows = next(typed, None), []
        for number, (body, leaf) in enumerate(zip(bodies, leaves, strict=True)):
            with for_user(self.graph, body):
                rows.append([passed_out(x) for x in _tensors(leaf, dtype, bool(number))])
            body.results += rows[-1]
        if len({tuple(x.dtype for x in row) for row in rows}) > 1:
            found = " and ".join(dict.fromkeys(str(row[0].dtype if row else None) for row in rows))
            raise BadTypeError(f"{self.origin}: The branches give different types: {found}.")
        return [
            column[0]._type.with_shape(reduce(either_shape, (x._type.shape for x in column)))
            for column in zip(*rows, strict=True)
        ]


def _kind(leaf: Any) -> Any:
    return getattr(leaf, "dtype", type(leaf).__name__)


def _tensors(leaf: Any, dtype: Any, flag: bool) -> list[Tensor]:
    if leaf is None:
        return []
    if isinstance(leaf, TensorArray):
        return leaf._parts
    if isinstance(leaf, Operation):
        with leaf.graph.control_dependencies([leaf]):
            return [constant(flag if dtype is None else np.array(flag, dtype))]
    return [leaf if isinstance(leaf, Tensor) else convert_to_tensor(leaf, dtype)]


def _rebuilt(leaves: Sequence[Any], tensors: list[Tensor]) -> Any:
    if not isinstance(leaves[0], TensorArray):
        return tensors[0] if tensors else None
    array = leaves[0]._with(tensors)
    known = [x._element.shape for x in leaves if x._element.shape is not None]
    array._element = array._element.with_shape(reduce(either_shape, known) if known else None)
    if len({x._fixed_size for x in leaves}) > 1:
        array._fixed_size = None
    return array
