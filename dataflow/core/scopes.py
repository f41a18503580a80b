"""Variables that are made, and found again, by name."""

from __future__ import annotations

import enum
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from dataflow import dtypes, initializers, regularizers
from dataflow.core import shapes
from dataflow.core.graph import Graph, GraphKeys, get_default_graph
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.composite import graph_of
from dataflow.ops.control import ensure_shape
from dataflow.ops.creation import convert_to_tensor


class _Reuse(enum.Enum):
    AUTO_REUSE = enum.auto()


#: As a scope's `reuse`: `get_variable` gives the variable if it exists, and otherwise makes it.
AUTO_REUSE = _Reuse.AUTO_REUSE


@dataclass(eq=False)
class VariableScope:
    """A prefix for the names given to `get_variable`, and the defaults for its arguments."""

    reuse: bool | _Reuse = False
    name: str = ""
    initializer: Any = None
    regularizer: Any = None
    dtype: Any = dtypes.float32
    original_name_scope: str = ""

    def reuse_variables(self) -> None:
        """From here to the end of the block, `get_variable` finds variables and makes none."""
        self.reuse = True

    def set_initializer(self, initializer: Any) -> None:
        """Change the default initialiser, to the end of the block."""
        self.initializer = initializer

    def set_regularizer(self, regularizer: Any) -> None:
        """Change the default regulariser, to the end of the block."""
        self.regularizer = regularizer

    def get_collection(self, name: str) -> list[Any]:
        """The items of a collection whose names lie under this scope."""
        items = get_default_graph().get_collection(name)
        return [x for x in items if getattr(x, "name", "").startswith(self._full(""))]

    def global_variables(self) -> list[Variable]:
        """The global variables under this scope."""
        return self.get_collection(GraphKeys.GLOBAL_VARIABLES)

    def trainable_variables(self) -> list[Variable]:
        """The trainable variables under this scope."""
        return self.get_collection(GraphKeys.TRAINABLE_VARIABLES)

    def local_variables(self) -> list[Variable]:
        """The local variables under this scope."""
        return self.get_collection(GraphKeys.LOCAL_VARIABLES)

    def _full(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name


class _Named(dict[str, Variable]):
    """A graph's variables that `get_variable` made."""


class _Entered(threading.local):
    """Where a thread is among a graph's variable scopes."""

    def __init__(self) -> None:
        self.current = VariableScope()
        # The names that a default name must avoid. Those inside a scope are forgotten on leaving
        # it, so that running the same code in it again arrives at the same names.
        self.taken: set[str] = set()


class Repeatable:
    """A block of code that finds, each time it is run again, the variables that it first made.

    It sees the same scope and the same default names as it did then.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._first: tuple[VariableScope, frozenset[str]] | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        entered = self._graph._attached(_Entered)
        outer, taken = entered.current, entered.taken
        scope, taken_then = self._first = self._first or (outer, frozenset(taken))
        entered.current, entered.taken = replace(scope, reuse=AUTO_REUSE), set(taken_then)
        try:
            yield
        finally:
            entered.current, entered.taken = outer, taken | entered.taken


def get_variable_scope() -> VariableScope:
    """The innermost variable scope."""
    return get_default_graph()._attached(_Entered).current


@contextmanager
def variable_scope(
    name_or_scope: str | VariableScope | None,
    default_name: str | None = None,
    values: Iterable[Any] | None = None,
    initializer: Any = None,
    regularizer: Any = None,
    *,
    reuse: Any = None,
    dtype: Any = None,
    use_resource: bool | None = None,
    auxiliary_name_scope: bool = True,
) -> Iterator[VariableScope]:
    """Prefix the names that `get_variable` is given in the block, and open a name scope too.

    With `reuse=True` it finds variables and makes none; with `df.AUTO_REUSE` it does either. Inner
    scopes inherit that and the defaults. A `default_name` is made unique, and a scope that was
    captured earlier is entered as it was, wherever this is.
    """
    graph = graph_of(values or ())
    entered = graph._attached(_Entered)
    outer, taken_before = entered.current, None
    if isinstance(name_or_scope, VariableScope):
        scope, taken_before = replace(name_or_scope), set(entered.taken)
        name = scope.name.rpartition("/")[2]
    else:
        name = _unused(entered, default_name, reuse) if name_or_scope is None else name_or_scope
        if not isinstance(name, str):
            raise BadTypeError(f"A variable scope is named by a string, not {name!r:.80}.")
        scope = replace(outer, name=outer._full(name) if name else outer.name)
    given = {"initializer": initializer, "regularizer": regularizer, "dtype": dtype}
    scope = replace(scope, **{key: value for key, value in given.items() if value is not None})
    scope.reuse = reuse if reuse is AUTO_REUSE else bool(reuse) or scope.reuse
    prefixed = graph.name_scope(name) if name and auxiliary_name_scope else nullcontext()
    with graph.as_default(), prefixed:
        if taken_before is None:
            scope.original_name_scope = graph._scope.prefix
        entered.current = scope
        entered.taken.add(scope.name)
        try:
            yield scope
        finally:
            entered.current = outer
            if taken_before is None:
                entered.taken = {x for x in entered.taken if not x.startswith(scope.name + "/")}
            else:
                entered.taken = taken_before


def make_template(name_: str, func_: Callable[..., Any], **kwargs: Any) -> Callable[..., Any]:
    """`func_`, with `kwargs`, in a variable scope of its own: later calls share the first's."""
    scopes: list[VariableScope] = []

    def template(*args: Any, **more: Any) -> Any:
        if scopes:
            with variable_scope(scopes[0], reuse=True):
                return func_(*args, **kwargs, **more)
        with variable_scope(None, name_) as scope:
            result = func_(*args, **kwargs, **more)
        scopes.append(scope)
        return result

    return template


def _unused(entered: _Entered, name: str | None, reuse: Any) -> str:
    if name is None:
        raise BadTypeError("A variable scope needs a name or a `default_name`.")
    if reuse:
        raise BadValueError("`reuse` needs a name: a default name is never the same twice.")
    numbered = (f"{name}_{number}" if number else name for number in itertools.count())
    return next(x for x in numbered if entered.current._full(x) not in entered.taken)


def get_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool | None = None,
    collections: Iterable[str] | None = None,
    *,
    use_resource: bool | None = None,
) -> Variable:
    """Make the variable of this name in the current variable scope or, under `reuse`, find it.

    `initializer` is one from `df.initializers`, or the value itself. The default is the scope's,
    then `glorot_uniform` for floats and zeros for the rest. What `regularizer` gives for a new
    variable joins the collection `GraphKeys.REGULARIZATION_LOSSES`.
    """
    graph = graph_of([initializer])
    scope, named = graph._attached(_Entered).current, graph._attached(_Named)
    full_name = scope._full(name)
    if full_name in named:
        return _reused(named[full_name], scope, shape, dtype)
    if scope.reuse is True:
        raise BadValueError(
            f"The scope has reuse=True, but get_variable has made no '{full_name}'. "
            "To make it if it is missing, use reuse=df.AUTO_REUSE."
        )
    initializer = scope.initializer if initializer is None else initializer
    if dtype is None and (initializer is None or _is_recipe(initializer)):
        dtype = scope.dtype
    variable = create(graph, full_name, shape, dtype, initializer, trainable, collections)
    named[full_name] = variable
    penalise(variable, scope.regularizer if regularizer is None else regularizer)
    return variable


def create(
    graph: Graph,
    name: str,
    shape: Any,
    dtype: Any,
    initializer: Any,
    trainable: bool | None,
    collections: Iterable[str] | None = None,
) -> Variable:
    """A new variable, whose name owes nothing to the name scope."""
    sizes = shapes.as_shape(shape)
    if initializer is None:
        initializer = "glorot_uniform" if dtypes.as_dtype(dtype).is_floating else "zeros"

    def value() -> Tensor:
        if not _is_recipe(initializer):
            return ensure_shape(convert_to_tensor(initializer, dtype), sizes)
        if sizes is None or None in sizes:
            raise BadValueError(
                f"The new variable '{name}' needs a fixed shape, not {shapes.describe(sizes)}."
            )
        made = initializers.get(initializer)(list(sizes), dtype=dtypes.as_dtype(dtype))
        return ensure_shape(convert_to_tensor(made, dtype), sizes)

    with graph.as_default(), graph.name_scope(None):
        return Variable(value, trainable, collections, name=name)


def penalise(variable: Variable, regularizer: Any) -> Tensor | None:
    """What a regulariser gives for a variable. It joins the graph's regularisation losses."""
    graph, function = variable.graph, regularizers.resolved(regularizer)
    if function is None:
        return None
    with graph.as_default(), graph._outside(), graph.name_scope(f"{variable.op.name}/Regularizer/"):
        penalty = function(variable)
    if penalty is not None:
        graph.add_to_collection(GraphKeys.REGULARIZATION_LOSSES, penalty)
    return penalty


def _is_recipe(initializer: Any) -> bool:
    return callable(initializer) or isinstance(initializer, str)


def _reused(variable: Variable, scope: VariableScope, shape: Any, dtype: Any) -> Variable:
    if not scope.reuse:
        raise BadValueError(
            f"{variable.op._origin} exists already. To share it, give its variable scope "
            "reuse=True or reuse=df.AUTO_REUSE. If a notebook's cell is being run again, begin it "
            "with df.reset_default_graph()."
        )
    try:
        shapes.merge(variable._type.shape, shapes.as_shape(shape))
        if dtype is not None and variable.dtype is not dtypes.as_dtype(dtype):
            raise BadValueError(f"It is {variable.dtype}, not {dtypes.as_dtype(dtype)}.")
    except BadValueError as error:
        raise BadValueError(f"Cannot share {variable.op._origin}. {error}") from None
    return variable
