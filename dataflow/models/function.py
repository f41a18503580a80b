"""`df.function`: a Python function of tensors, called with arrays."""

from __future__ import annotations

import functools
import inspect
import os
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from dataflow.core import shapes
from dataflow.core.graph import Graph, get_default_graph
from dataflow.core.scopes import Repeatable
from dataflow.core.specs import TensorSpec
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.dtypes import to_array
from dataflow.errors import BadTypeError, BadValueError
from dataflow.models.default_session import SessionOptions, SessionProvider
from dataflow.models.session import Session
from dataflow.models.tracing import Traces, is_array, making_variables_once
from dataflow.support import nest


class _InGraph(WeakKeyDictionary["Function", tuple[Traces, SessionProvider, Repeatable]]):
    """What each function has built in a graph. Kept there, it ends when the graph does."""


class Function:
    """What `df.function` gives."""

    def __init__(
        self,
        python_function: Callable[..., Any],
        specs: Sequence[Any] | None,
        options: SessionOptions,
    ) -> None:
        if not callable(python_function):
            raise BadTypeError(f"df.function takes a function, not {python_function!r:.80}.")
        functools.update_wrapper(self, python_function, updated=())
        self.python_function, self._options = python_function, options
        if specs is not None and not all(
            isinstance(x, TensorSpec) and x.shape for x in nest.flatten(specs)
        ):
            raise BadTypeError(
                f"`input_signature` holds TensorSpecs of known rank, not {specs!r:.80}."
            )
        self._specs = specs
        self._signature = inspect.signature(python_function)
        self._name = re.sub(r"\W", "", getattr(python_function, "__name__", "")) or "function"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        graph = get_default_graph()
        tensors = [x for x in nest.flatten([args, kwargs]) if isinstance(x, Tensor)]
        is_nested = graph._scope.program or graph._scope.body
        if is_nested or not all(isinstance(x, Variable) for x in tensors):
            return self.python_function(*args, **kwargs)
        session = self.session
        trace, arrays = self._find(graph, args, kwargs)
        return trace.run(session, arrays)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property
    def session(self) -> Session:
        """The Session that it runs in: for a Saver, or to read a variable."""
        graph = get_default_graph()
        return self._state(graph)[1].session(graph)

    def plan(self, *args: Any, **kwargs: Any) -> Any:
        """The Plan that a call with these arguments would use. It changes no variable."""
        trace, arrays = self._find(get_default_graph(), args, kwargs)
        return self.session.plan(trace.fetches, dict(zip(trace.inputs, arrays, strict=True)))

    def _state(self, graph: Graph) -> tuple[Traces, SessionProvider, Repeatable]:
        states = graph._attached(_InGraph)
        if self not in states:
            states[self] = (
                Traces(graph, self._name),
                SessionProvider(self._options),
                Repeatable(graph),
            )
        return states[self]

    def _find(self, graph: Graph, args: Any, kwargs: Any) -> Any:
        traces, _, scope = self._state(graph)

        def build(given: Any) -> Any:
            def call() -> Any:
                with scope.entered():
                    return self.python_function(*given[0], **given[1])

            return making_variables_once(graph, self._name, call) if traces.count else call()

        bound = self._signature.bind(*args, **kwargs)
        if self._specs is None:
            return traces.find(build, (bound.args, bound.kwargs))
        bound.apply_defaults()
        skipped = int(next(iter(bound.arguments), None) == "self")
        for name, spec in zip(list(bound.arguments)[skipped:], self._specs, strict=False):
            bound.arguments[name] = _conformed(name, bound.arguments[name], spec)
        declared = [spec._type.shape for spec in nest.flatten(self._specs)]
        if sum(map(is_array, nest.flatten(bound.arguments))) != len(declared):
            raise BadValueError(
                f"The arrays given to '{self._name}' are not its input_signature's."
            )
        return traces.find(build, (bound.args, bound.kwargs), declared)


def _conformed(name: str, value: Any, spec: Any) -> Any:
    try:
        if isinstance(spec, Mapping):
            return {key: _conformed(name, value[key], inner) for key, inner in spec.items()}
        if not isinstance(spec, TensorSpec):
            return [_conformed(name, *pair) for pair in zip(value, spec, strict=True)]
        array = to_array(value, spec.dtype)
        shapes.merge(spec._type.shape, array.shape)
    except (KeyError, TypeError, ValueError) as error:
        raise BadValueError(f"The argument `{name}` does not fit {spec}. {error}") from None
    return array


def function(
    func: Callable[..., Any] | None = None,
    input_signature: Sequence[Any] | None = None,
    *,
    devices: Any = None,
    strategy: Any = None,
    logdir: str | os.PathLike[str] | None = None,
    precision: str | None = None,
) -> Any:
    """Make a function of tensors into one that takes and gives arrays. It can be a decorator.

    The function is traced once for each mix of its arrays' types and ranks and its other
    arguments' values, so a new batch size costs no trace. Every write that it builds runs, in
    order, and variables keep their values between calls. Called with tensors, it only builds ops.
    An `input_signature` of `df.TensorSpec`s fixes the first arguments' types and shapes instead.

    A graph's functions and Models share one Session, and so one set of values. `devices`,
    `strategy`, `logdir` and `precision` are that Session's; without them it stays as it is. Inside
    `with df.Session():` a function runs in that Session instead.
    """
    options = SessionOptions(devices, strategy, logdir, precision)
    decorate = functools.partial(Function, specs=input_signature, options=options)
    return decorate if func is None else decorate(func)
