"""Users' functions of an element, and tensors that a dataset is built from.

A function is traced once, as tf.data does, and its ops then run on the host's NumPy evaluator. One
that cannot take tensors, because it uses NumPy or Python's `if`, is called on each element. So is
one that draws random numbers of its own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from dataflow.core.graph import Graph, get_default_graph
from dataflow.core.tensor import Tensor
from dataflow.data import tracing, values
from dataflow.data.pipe import SAMPLE, Element, Pass, Pipe
from dataflow.errors import BadTypeError, BadValueError, UnimplementedError
from dataflow.lowering.interpreter import Interpreter
from dataflow.lowering.segment import BoundaryPolicy
from dataflow.lowering.segment_cache import SegmentCache
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.sizes import as_int
from dataflow.support import nest


class _Evaluator(threading.local):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._segment_cache = SegmentCache(graph, BoundaryPolicy())

    def __call__(
        self, tensors: Sequence[Tensor], fed: Mapping[Tensor, np.ndarray], count: Callable[[], int]
    ) -> list[np.ndarray]:
        """Random ops take `count()` for their number of runs."""

        def read(name: str) -> np.ndarray:
            variable = self._graph._variables[name]
            if not variable._counts_runs:
                raise UnimplementedError(
                    f"A dataset cannot read {variable.op._origin}. Use it after get_next."
                )
            return np.array(count(), np.int64)

        return self._segment_cache.start(tensors, (), fed).complete(Interpreter(read))


def arrays_of(leaves: Sequence[np.ndarray | Tensor], current: Pass) -> list[np.ndarray]:
    """Tensors among them are worked out, from what the iterator's initializer was fed."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    count = current.random(None).integers(2**62).item if tensors else int
    found = iter(_Evaluator(tensors[0].graph)(tensors, current.fed, count) if tensors else ())
    return [next(found) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


class Count:
    """An argument that is a whole number, or a tensor that gives one for each pass."""

    def __init__(self, name: str, value: Any, *, least: int) -> None:
        self._name, self._value, self._least = name, value, least
        self.known = None if isinstance(value, Tensor) else self._checked(value)

    @property
    def key(self) -> Hashable:
        """Equal for two counts that are surely equal."""
        return ("tensor", self._value.name) if self.known is None else self.known

    def of(self, current: Pass) -> int:
        if self.known is not None:
            return self.known
        return self._checked(arrays_of([self._value], current)[0][()])

    def _checked(self, value: Any) -> int:
        if (number := as_int(value)) < self._least:
            raise BadValueError(f"`{self._name}` is at least {self._least}, not {number}.")
        return number


class Function:
    """With a `seed`, the function is always given arrays, and also a generator as `rng`."""

    def __init__(self, function: Callable[..., Any], pipe: Pipe, seed: int | None = None) -> None:
        if not callable(function):
            raise BadTypeError(f"Expected a function, but got {function!r:.80}.")
        self._function, self._pipe, self._seed = function, pipe, seed
        self._name = f"the function {getattr(function, '__name__', function)!s:.60}"
        self._graph = get_default_graph()
        self._call: Callable[[Element, Pass, int], Element] = self._with_arrays
        self.is_traced = self.is_pure = False
        if seed is not None:
            self.types = self._sampled()
            return
        try:
            trace = tracing.traced(self._on_tensors, pipe.static_types, "map")
        except Exception as untraceable:
            try:
                self.types = self._sampled()
            except Exception as error:
                raise error from untraceable
            return
        self.types, self.is_traced = nest.map_leaves(values.type_of, trace.result), True
        if trace.is_repeatable:
            self.is_pure = not trace.calls_python
            self._call = partial(
                self._evaluated, _Evaluator(self._graph), trace.inputs, nest.flatten(trace.result)
            )
        else:
            self._call_for_each()

    def __call__(self, element: Element, current: Pass, number: int) -> Element:
        return self._call(element, current, number)

    def _call_for_each(self) -> None:
        """Its sizes may be random too, so they are those that several traces agree on."""
        for _ in range(values.SAMPLED):
            try:
                _, _, outputs = self._traced_anew()
            except Exception as error:
                raise UnimplementedError(
                    f"{self._name.capitalize()} draws random numbers outside the graph, so it is "
                    "called for each element, and cannot then use tensors that were made outside "
                    f"it. Make them within it, or draw with df.random ops. It raised: {error}"
                ) from error
            found = map(values.type_of, nest.flatten(outputs))
            self.types = nest.pack_as(
                self.types, map(values.covering, nest.flatten(self.types), found)
            )
        self._call = self._with_either

    def _with_either(self, element: Element, current: Pass, number: int) -> Element:
        """Arrays are far quicker, so it is given them until it shows that it needs tensors."""
        with suppress(Exception), Graph().as_default() as graph:
            result = self._with_arrays(element, current, number)
            if not graph._operations:
                return result
        self._call = self._with_tensors
        return self._call(element, current, number)

    def _with_arrays(self, element: Element, current: Pass, number: int) -> Element:
        result = self._on_arrays(element, current, number)
        return values.element(result, self.types, self._name, check_shapes=False)

    def _with_tensors(self, element: Element, current: Pass, number: int) -> Element:
        graph, inputs, result = self._traced_anew()
        outputs, own = nest.flatten(result), replace(current, fed={})
        arrays = self._evaluated(_Evaluator(graph), inputs, outputs, element, own, number)
        return values.element(
            nest.pack_as(result, arrays), self.types, self._name, check_shapes=False
        )

    def _traced_anew(self) -> tuple[Graph, list[Tensor], Any]:
        with tracing.scratch_graph(self._graph).as_default() as graph:
            inputs, result, _ = tracing.on_placeholders(
                self._on_tensors, self._pipe.static_types, "map"
            )
        return graph, inputs, result

    def _evaluated(
        self,
        evaluate: _Evaluator,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        element: Element,
        current: Pass,
        number: int,
    ) -> Element:
        fed = {**current.fed, **dict(zip(inputs, element, strict=True))}
        return evaluate(outputs, fed, lambda: int(self._random(current, number).integers(2**62)))

    def _random(self, current: Pass, number: int) -> np.random.Generator:
        return current.random(self._seed, self._pipe.depth, number)

    def _on_arrays(self, element: Element, current: Pass, number: int) -> Any:
        # A function that works in place must not change the arrays that the dataset was made from.
        argument = self._pipe.packed([array.copy() for array in element])
        extra = {} if self._seed is None else {"rng": self._random(current, number)}
        return applied(self._function, argument, **extra)

    def _on_tensors(self, inputs: Any) -> Any:
        return nest.map_leaves(
            convert_to_tensor, values.components(applied(self._function, inputs))
        )

    def _sampled(self) -> Any:
        first = enumerate(islice(self._pipe.elements(SAMPLE, 0), values.SAMPLED))
        samples = [values.components(self._on_arrays(x, SAMPLE, number)) for number, x in first]
        if any(isinstance(leaf, Tensor) for leaf in nest.flatten(samples)):
            raise BadTypeError(
                f"{self._name.capitalize()} makes tensors, but cannot be given them. Use either "
                "df ops or NumPy in it, or wrap the NumPy in df.py_func."
            )
        return values.common_types(samples, self._name)


def applied(function: Callable[..., Any], argument: Any, **extra: Any) -> Any:
    """A plain tuple is spread over the function's arguments."""
    return function(*(argument if type(argument) is tuple else (argument,)), **extra)
