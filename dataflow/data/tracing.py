"""Traces users' functions, and tells whether one draws random numbers that a trace would fix.

Two traces that differ show it for any source, but a coin can fall the same way twice. So the
function is also watched for a use of the generators of Python, NumPy, PyTorch and the system.
"""

from __future__ import annotations

import gc
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from dataflow.core.graph import Graph, get_default_graph
from dataflow.core.tensor import Operation, Tensor
from dataflow.ops.creation import placeholder
from dataflow.primitives.flow import Call
from dataflow.primitives.sources import Constant
from dataflow.support import nest

_SYSTEM = {"urandom", "getrandom"}
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
# Their functions have no generator but one that the caller gave them.
_HOLDING_NONE = {*sys.stdlib_module_names, "numpy"}
# How far from a variable a generator is looked for, as `self.steps[0].rng` is, and how widely.
_DEPTH, _BREADTH = 7, 64


class Trace(NamedTuple):
    inputs: list[Tensor]
    result: Any
    is_repeatable: bool  # whether each element may be given the same ops
    calls_python: bool = True


def traced(function: Callable[[Any], Any], types: Any, scope: str) -> Trace:
    """What a function makes of placeholders of these types, in the default graph."""
    watch, graph = _RandomnessProbe(), get_default_graph()
    # Random ops take their keys from their names, so both traces have one prefix.
    with graph.name_scope(scope) as named:
        prefix = named
    with watch.watching():
        inputs, result, ops = on_placeholders(function, types, prefix)
    if watch.has_drawn:
        return Trace(inputs, result, is_repeatable=False)
    try:
        with scratch_graph(graph).as_default():
            _, _, again = on_placeholders(function, types, prefix)
    except Exception:
        # It uses tensors of its own graph, where a second trace would rename later ops.
        again = ops
    calls = any(isinstance(x._primitive, Call) for x in ops)
    return Trace(inputs, result, _outline(ops) == _outline(again), calls_python=calls)


def on_placeholders(
    function: Callable[[Any], Any], types: Any, scope: str
) -> tuple[list[Tensor], Any, list[Operation]]:
    """The placeholders, the function's result, and the ops that it added."""
    graph = get_default_graph()
    with graph._outside(), graph.device(None), graph.name_scope(scope):
        inputs = nest.map_leaves(lambda x: placeholder(x.dtype, x.shape), types)
        before = len(graph._operations)
        return nest.flatten(inputs), function(inputs), graph._operations[before:]


def scratch_graph(like: Graph) -> Graph:
    """For ops that must not pile up in the user's graph."""
    graph = Graph()
    graph.seed, graph._entropy = like.seed, like._entropy
    return graph


def _outline(ops: Sequence[Operation]) -> list[object]:
    return [x._primitive if isinstance(x._primitive, Constant) else type(x._primitive) for x in ops]


class _RandomnessProbe:
    def __init__(self) -> None:
        self._has_called = False
        # The methods of NumPy's generators raise no events, so they are compared afterwards.
        self._states: list[tuple[Callable[[], Any], bytes]] = []
        self._seen: dict[tuple[int, int], object] = {}

    @property
    def has_drawn(self) -> bool:
        return self._has_called or any(pickle.dumps(now()) != then for now, then in self._states)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._remember(np.random.get_state)
        if torch := sys.modules.get("torch"):
            self._remember(lambda: torch.get_rng_state().numpy())
        before = sys.getprofile()
        # A compiled profiler, such as cProfile, could not be put back.
        if before is not None and not callable(before):
            self._remember(random.getstate)
            yield
            return
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(before)

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if _is_ours(frame):
            return
        if event == "c_call":
            owner = getattr(callee, "__self__", None)
            if isinstance(owner, random.Random) or callee.__name__ in _SYSTEM:
                self._has_called = True
        elif event == "call" and _module(frame).partition(".")[0] not in _HOLDING_NONE:
            for value in _variables(frame):
                self._look_in(value, _DEPTH, frame.f_code)

    def _look_in(self, value: Any, depth: int, code: CodeType) -> None:
        kind = type(value)
        if issubclass(kind, (Tensor, Graph, FunctionType)):
            return
        if issubclass(kind, (ModuleType, type)):
            inner = [vars(value)[name] for name in code.co_names if name in vars(value)]
        elif (id(value), depth) in self._seen:
            return
        else:
            self._seen[id(value), depth] = value
            if issubclass(kind, _GENERATORS):
                self._remember(lambda: value)
                return
            if kind.__name__ == "Generator" and kind.__module__.startswith("torch"):
                self._remember(lambda: value.get_state().numpy())
                return
            inner = gc.get_referents(value)[:_BREADTH]
        for each in inner if depth else ():
            self._look_in(each, depth - 1, code)

    def _remember(self, state: Callable[[], Any]) -> None:
        self._states.append((state, pickle.dumps(state())))


def _is_ours(frame: FrameType | None) -> bool:
    """A new Graph draws its entropy through `secrets`, which says nothing of the function."""
    while frame and _module(frame) in ("random", "secrets"):
        frame = frame.f_back
    return frame is not None and _module(frame).partition(".")[0] == "dataflow"


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _variables(frame: FrameType) -> list[Any]:
    named = [frame.f_globals[x] for x in frame.f_code.co_names if x in frame.f_globals]
    return [*frame.f_locals.values(), *named]
