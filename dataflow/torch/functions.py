"""`df.torch.function`: a PyTorch step that runs on a Session's devices."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from dataflow.errors import BadTypeError, DataflowError, UnimplementedError
from dataflow.support.progress import stage
from dataflow.torch import internals
from dataflow.torch.capture import nesting
from dataflow.torch.capture.arguments import Arguments
from dataflow.torch.capture.step import Step
from dataflow.torch.capture.tracing import Freedom, traced
from dataflow.torch.guards import PythonState, Retrace
from dataflow.torch.state import store as stores
from dataflow.torch.state.cells import LOCK
from dataflow.torch.state.store import Store, store_for

# The traces that a function keeps. The one that was taken first goes first.
_KEPT_TRACES = 256
_tracing = threading.local()


def function(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Run a PyTorch function, with its backward pass and optimiser, on any devices.

    Use it bare, with options, or on any callable. The options are `Session`'s, but several devices
    with no `strategy` mean `AutoStrategy`. The tensors among the arguments are the batch. All
    others that it reads or writes stay on the devices, and are current whenever Python looks.

    It computes what it would without the decorator, or raises UnimplementedError with the line.
    The result also has `save`, `restore`, `plan` and `session`.
    """
    stores.check(options)
    if fn is None:
        return functools.partial(function, **options)
    if not callable(fn):
        raise BadTypeError(f"df.torch.function takes a callable, then keywords, not {fn!r:.80}.")
    return Function(fn, options)


class Function:
    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, {k: x for k, x in options.items() if x is not None}
        self._name = "".join(filter(str.isidentifier, [getattr(fn, "__name__", "")])) or "step"
        self._python = PythonState(fn)
        self._store: Store | None = None
        self._steps: dict[Hashable, list[Step]] = {}
        self._freedom: dict[Hashable, Freedom] = {}
        # The classes of arguments that are other objects in each call.
        self._batches: set[type] = set()
        self._last: _Seen | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(_tracing, "is_on", False):
            return self._fn(*args, **kwargs)
        with LOCK:
            step, call = self._ready(args, kwargs)
            result = step.run(call)
            stores.keep_values_at_exit()
            return result

    def plan(self, /, *args: Any, **kwargs: Any) -> Any:
        """The Plan that a call would use. Nothing runs."""
        with LOCK:
            step, call = self._ready(args, kwargs)
            return step.plan(call)

    @property
    def session(self) -> Any:
        """The Session that it runs in. If that is closed, the next call opens another."""
        with LOCK:
            return self._opened().session

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else Method(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not isinstance(self._fn, torch.nn.Module):
            raise AttributeError(f"A df.torch.function has no attribute {name!r}.")
        return getattr(self._fn, name)

    def __repr__(self) -> str:
        return f"<df.torch.function {self._name}>"

    def _opened(self) -> Store:
        if self._store is None or not self._store.is_open:
            self._store = store_for(self._options)
        return self._store

    def _ready(self, args: Any, kwargs: dict[str, Any]) -> tuple[Step, Arguments]:
        as_state: set[int] = set()
        is_counted = False
        while True:
            call = Arguments(args, kwargs, self._python.inputs(), as_state, self._batches)
            steps, reasons = self._steps.get(call.key, []), []
            for at, step in enumerate(steps):
                if reason := step.mismatch(call):
                    reasons.append(reason)
                    continue
                if at:
                    steps.insert(0, steps.pop(at))
                break
            else:
                if not is_counted:
                    is_counted = True
                    self._learn(call, steps, reasons)
                    continue
                if (new := self._new_step(call)) is None:
                    continue
                step = new
            if conflicts := step.conflicts(call) - as_state:
                as_state |= conflicts
                continue
            self._bind(step)
            return step, call

    def _bind(self, step: Step) -> None:
        if not self._options:
            self._store = step.binding.home() or self._store
        with internals.plain_tensors():
            step.binding.bind(self._opened())

    def _learn(self, call: Arguments, steps: list[Step], reasons: list[str]) -> None:
        """No trace serves the call. What has changed since the last may well change again."""
        last, seen = self._last, _Seen(call)
        self._last = seen
        if last is None:
            return
        changed = (x for x, leaf in seen.leaves.items() if last.leaves.get(x) != leaf)
        reason = reasons[0] if reasons else next(changed, "the types of its arguments")
        self._python.missed([x.trace.record for x in steps], or_because=reason)
        for name, leaf in seen.leaves.items():
            before = last.leaves.get(name)
            is_other = type(leaf) is type(before) is nesting.Identity and leaf != before
            if is_other and nesting.is_batch(leaf.value):
                self._batches.add(type(leaf.value))
        if steps:
            freedom, trace = self._freedom[call.key], steps[0].trace
            fixed = trace.fixed_numbers.items()
            freedom.numbers |= {at for at, x in fixed if call.numbers[at] != x}
            for at, (wanted, shape) in enumerate(zip(trace.shapes, call.shapes, strict=True)):
                if wanted and wanted[1:] != shape[1:]:
                    freedom.images.add(at)

    def _new_step(self, call: Arguments) -> Step | None:
        """None if it should be tried again."""
        # The workers start while it is traced. With no options, its state may be elsewhere.
        if self._options or not stores.any_is_open():
            self._opened()
        freedom = self._freedom.setdefault(call.key, Freedom())
        step = None
        try:
            with stage("tracing"):
                _tracing.is_on = True
                try:
                    step = Step(traced(self._python, call, freedom), self._name)
                finally:
                    _tracing.is_on = False
                if reason := step.mismatch(call, is_new=True):
                    raise UnimplementedError(f"While it was traced, {self._name} changed {reason}.")
                if not step.conflicts(call):
                    self._bind(step)
        except Retrace:
            return None
        except Exception as error:
            if step:
                step.abandon()
            is_ours = isinstance(error, DataflowError) and not isinstance(error, UnimplementedError)
            if not freedom.is_symbolic or (is_ours and not step):
                freedom.is_symbolic = True
                raise
            # Some code, and some operators, need their sizes and numbers as plain ints.
            freedom.is_symbolic = False
            return None
        self._steps.setdefault(call.key, []).insert(0, step)
        if sum(map(len, self._steps.values())) > _KEPT_TRACES:
            key = next(iter(self._steps))
            self._steps[key].pop()
            if not self._steps[key]:
                del self._steps[key], self._freedom[key]
        return step


class Method:
    """A Function in a class's body, as one instance has it."""

    def __init__(self, function: Function, instance: Any) -> None:
        self._function, self._instance = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function.plan(self._instance, *args, **kwargs)

    @property
    def session(self) -> Any:
        return self._function.session


class _Seen:
    def __init__(self, call: Arguments) -> None:
        self.leaves = dict(call.names())
