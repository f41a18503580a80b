"""What every public op shares: its graph, its name, and errors that point at the user's line."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from dataflow.core.graph import Graph, get_default_graph
from dataflow.core.origin import Origin, users_line
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Operation, Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.primitives.shaping import Identity

F = TypeVar("F", bound=Callable[..., Any])


def _graph_items(arguments: Iterable[Any]) -> list[Tensor | Operation]:
    """The tensors and ops among the arguments, or in lists of them."""
    found = []
    for argument in arguments:
        items = argument if isinstance(argument, list | tuple) else [argument]
        found += [item for item in items if isinstance(item, Tensor | Operation)]
    return found


def graph_of(arguments: Iterable[Any]) -> Graph:
    items = _graph_items(x.values if isinstance(x, IndexedSlices) else x for x in arguments)
    return items[0].graph if items else get_default_graph()


def composite(default_name: str, **spellings: str | None) -> Callable[[F], F]:
    """Make a function that builds ops act as one op.

    It runs in its operands' graph and in a scope of its own, named by its `name` argument (or, if
    it has none, by `scope`), and the op that it returns takes that name. `spellings` maps each
    further keyword that it accepts to the parameter that it stands for, or to None for a hint to
    TensorFlow that changes no value.
    """

    def decorate(build: F) -> F:
        parameters = inspect.signature(build).parameters
        naming = "name" if "name" in parameters else "scope"
        by_position = parameters[naming].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
        position = list(parameters).index(naming) if by_position else None

        @functools.wraps(build)
        def op(*args: Any, **kwargs: Any) -> Any:
            for spelling in spellings.keys() & kwargs.keys():
                _respell(kwargs, spelling, spellings[spelling])
            arguments = (*args, *kwargs.values())
            graph = graph_of(arguments)
            given = args[position] if position is not None and position < len(args) else None
            name = graph._unique_name(kwargs.get(naming) or given or default_name)
            outer, first = graph._scope.function, len(graph._operations)
            kind = op.__name__
            with graph.as_default(), graph._within(prefix=name + "/", function=outer or kind):
                try:
                    return _named(build(*args, **kwargs), first, name, kind)
                except (BadValueError, BadTypeError) as error:
                    if outer:
                        raise
                    origin = Origin(name, kind, *users_line())
                    types = [str(x._type) for x in _graph_items(arguments) if isinstance(x, Tensor)]
                    raise type(error)(f"{origin}: {', '.join(types)}\n{error}") from None

        vars(op).update(_is_op=True, _spellings=spellings)
        return cast(F, op)

    return decorate


def declared(
    build: F, name: str, doc: str, default_name: str | None = None, **spellings: str | None
) -> F:
    """`composite`, for a function that a factory made. `default_name` is `name` in CamelCase."""
    build.__name__ = build.__qualname__ = name
    build.__doc__ = doc
    return composite(default_name or name.title().replace("_", ""), **spellings)(build)


def _respell(arguments: dict[str, Any], spelling: str, parameter: str | None) -> None:
    value = arguments.pop(spelling)
    if parameter is None or value is None:
        return
    if arguments.get(parameter) is not None:
        raise BadTypeError(f"`{spelling}` is another name for `{parameter}`. Give only one.")
    arguments[parameter] = value


def _named(result: Any, first: int, name: str, kind: str) -> Any:
    if isinstance(result, Tensor) and result.op._index < first:
        result = Identity()(result)
    if isinstance(result, Tensor | Operation):
        result.graph._rename(result.graph._operation(result), name, kind)
    return result
