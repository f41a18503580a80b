"""Users' functions of an element, and tensors that a dataset is built from.

A function is traced once, as tf.data does, and its ops then run on the host's NumPy evaluator. One
that cannot take tensors, because it uses NumPy or Python's `if`, is called on each element.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from dataflow import nest
from dataflow.course import Courses
from dataflow.data import values
from dataflow.data.pipe import Element, Pass, Pipe
from dataflow.errors import BadTypeError, BadValueError, UnimplementedError
from dataflow.graph import Graph, get_default_graph
from dataflow.interpreter import Interpreter
from dataflow.ops.creation import convert_to_tensor, placeholder
from dataflow.ops.sizes import as_int
from dataflow.passes.segment import Crossing
from dataflow.tensor import Tensor


class _Evaluator(threading.local):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._courses = Courses(graph, Crossing())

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

        return self._courses.start(tensors, (), fed).complete(Interpreter(read))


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
        self.is_traced = False
        if seed is not None:
            self.types = self._sampled()
            return
        try:
            self.types = self._traced()
        except Exception as untraceable:
            try:
                self.types = self._sampled()
            except Exception as error:
                raise error from untraceable

    def __call__(self, element: Element, current: Pass, number: int) -> Element:
        if not self.is_traced:
            result = self._on_arrays(element, current, number)
            return values.element(result, self.types, self._name, check_shapes=False)
        fed = {**current.fed, **dict(zip(self._inputs, element, strict=True))}
        random = self._random
        return self._evaluate(
            self._outputs, fed, lambda: int(random(current, number).integers(2**62))
        )

    def _random(self, current: Pass, number: int) -> np.random.Generator:
        return current.random(self._seed, self._pipe.depth, number)

    def _on_arrays(self, element: Element, current: Pass, number: int) -> Any:
        # A function that works in place must not change the arrays that the dataset was made from.
        argument = self._pipe.packed([array.copy() for array in element])
        extra = {} if self._seed is None else {"rng": self._random(current, number)}
        return applied(self._function, argument, **extra)

    def _traced(self) -> Any:
        graph = get_default_graph()
        with graph._outside(), graph.device(None), graph.name_scope("map"):
            inputs = nest.map_leaves(lambda x: placeholder(x.dtype, x.shape), self._pipe.promised)
            result = values.components(applied(self._function, inputs))
            outputs = nest.map_leaves(convert_to_tensor, result)
        self._inputs, self._outputs = nest.flatten(inputs), nest.flatten(outputs)
        self._evaluate, self.is_traced = _Evaluator(graph), True
        return nest.map_leaves(values.type_of, outputs)

    def _sampled(self) -> Any:
        current = Pass(0, (0,))
        first = enumerate(islice(self._pipe.elements(current, 0), values.SAMPLED))
        samples = [values.components(self._on_arrays(x, current, number)) for number, x in first]
        if any(isinstance(leaf, Tensor) for leaf in nest.flatten(samples)):
            raise BadTypeError(
                f"{self._name.capitalize()} makes tensors, but cannot be given them. Use either "
                "df ops or NumPy in it, or wrap the NumPy in df.py_func."
            )
        return values.common_types(samples, self._name)


def applied(function: Callable[..., Any], argument: Any, **extra: Any) -> Any:
    """A plain tuple is spread over the function's arguments."""
    return function(*(argument if type(argument) is tuple else (argument,)), **extra)
