"""`df.torch.function`: a PyTorch step that runs on a Session's devices."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

import torch

from dataflow.errors import BadTypeError, BadValueError, InvalidArgumentError, UnimplementedError
from dataflow.support.interrupts import DeferredInterrupt
from dataflow.support.stored import reading
from dataflow.torch import modules
from dataflow.torch.calls.backward import Backward
from dataflow.torch.calls.cache import Steps
from dataflow.torch.calls.step import Step
from dataflow.torch.capture.arguments import Arguments
from dataflow.torch.capture.tracing import is_tracing
from dataflow.torch.state import saving
from dataflow.torch.state import store as stores
from dataflow.torch.state.cells import LOCK
from dataflow.torch.state.discovery import Found, discover
from dataflow.train.checkpoints import SUFFIX
from dataflow.train.retention import Run


def function(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Run a PyTorch function, with its backward pass and optimiser, on any devices.

    Use it bare, with options, or on any callable. The options are `Session`'s, but several devices
    with no `strategy` mean `AutoStrategy`. The tensors among the arguments are the batch. All
    others that it reads or writes stay on the devices, and are current whenever Python looks.

    It computes what it would without the decorator, or raises UnimplementedError with the line.
    The result also has `save(path)`, `restore(path)`, `plan(*args)` and `session`.
    """
    stores.completed(options)
    if fn is None:
        return functools.partial(function, **options)
    if not callable(fn):
        raise BadTypeError(f"df.torch.function takes a callable, then keywords, not {fn!r:.80}.")
    made = Function(fn, options)
    return modules.decorated(made) if isinstance(fn, torch.nn.Module) else made


class Function:
    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, {k: x for k, x in options.items() if x is not None}
        name = getattr(fn, "__name__", type(fn).__name__)
        self._name = name if name.isidentifier() else "function"
        self._steps = Steps(fn, self._name, self._options)
        self._saves = Run()
        # A checkpoint of state that only the next call's arguments lead to.
        self._to_restore: saving.Saved | None = None

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self._fn(*args, **kwargs)
        with LOCK:
            step, call = self._ready(args, kwargs)
            if step.trace.awaits_backward and step.tie is None:
                step.tie = Backward(self._steps, step.trace).tie
            try:
                # A step count on the host must not part from the weights on the devices.
                with DeferredInterrupt() as interrupt:
                    result = step.run(call)
            except InvalidArgumentError as failure:
                self._steps.raise_own(step, call, failure)
                raise
            stores.keep_values_at_exit()
            if interrupt.is_asked:
                raise KeyboardInterrupt
            return result

    def plan(self, /, *args: Any, **kwargs: Any) -> Any:
        """The Plan that a call would use. It changes no variable."""
        with LOCK:
            step, call = self._ready(args, kwargs)
            return step.plan(call)

    @property
    def session(self) -> Any:
        """The Session that it runs in. If that is closed, the next call opens another."""
        with LOCK:
            return self._steps.store.session

    def save(self, path: str | os.PathLike[str]) -> str:
        """Write a checkpoint of all its state, PyTorch's random state too, and return the path."""
        return self._save(path, self._steps.objects)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Set its state from a checkpoint, all or none. It need not have been called yet."""
        self._restore(path, self._steps.objects)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else Method(self, instance)

    def __reduce__(self) -> Any:
        """A copy of a model that holds one has one of its own, with no traces yet."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Function, (self._fn, self._options)

    def __repr__(self) -> str:
        return f"<df.torch.function {self._name}>"

    def _ready(self, args: Any, kwargs: dict[str, Any]) -> tuple[Step, Arguments]:
        if self._to_restore:
            saved, self._to_restore = self._to_restore, None
            found = self._found(Arguments(args, kwargs).named_objects())
            saving.restore(found, saved, random_state=False)
        return self._steps.ready(args, kwargs)

    def _found(self, objects: dict[str, Any]) -> Found:
        return discover({"": self._fn} | objects)

    def _save(self, path: Any, objects: dict[str, Any]) -> str:
        given = os.fspath(path).removesuffix(SUFFIX)
        if given.endswith(os.sep) or Path(given).name in ("", ".."):
            raise BadValueError(f"'{path}' is a folder. Add a name, as in '{Path(path, 'step')}'.")
        with LOCK:
            if self._to_restore:
                raise BadValueError("Its state is among its arguments, so call it before saving.")
            found = self._found(objects)
            traces = [x.trace for each in self._steps.by_key.values() for x in each]
            used = {id(x) for trace in traces for x in trace.state_tensors()}
            latest = [each[0].trace for each in self._steps.by_key.values() if each][-1:]
            written = {id(x) for trace in latest for x in trace.state_tensors(written=True)}
            if written - found.ids():
                raise UnimplementedError(
                    f"{self._name} writes a tensor that has no name in the script, so another "
                    "process could not restore it. Keep it in a variable, an attribute or a dict."
                )
            names = (*found.tensors, *found.optimisers)
            needs_arguments = any(x.startswith(tuple(objects)) for x in names)
            used |= set(map(id, self._steps.python.inputs()))
            saving.save(found, used, needs_arguments, Path(given), self._saves)
        return os.fspath(path)

    def _restore(self, path: Any, objects: dict[str, Any]) -> None:
        if path is None:
            raise BadValueError("There is no checkpoint to restore: the path is None.")
        with LOCK:
            saved = saving.load(Path(path))
            if objects or not saved.metadata.needs_arguments:
                saving.restore(self._found(objects), saved)
                self._to_restore = None
            else:
                saving.restore_random_state(saved)
                self._to_restore = saved
            with reading(saved.file):
                self._saves.note(saved.file)


class Method:
    """A Function in a class's body, as one instance has it."""

    def __init__(self, function: Function, instance: Any) -> None:
        functools.update_wrapper(self, MethodType(function._fn, instance), updated=())
        self._function, self._instance = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function.plan(self._instance, *args, **kwargs)

    @property
    def session(self) -> Any:
        return self._function.session

    def save(self, path: str | os.PathLike[str]) -> str:
        return self._function._save(path, self._objects())

    def restore(self, path: str | os.PathLike[str]) -> None:
        self._function._restore(path, self._objects())

    def _objects(self) -> dict[str, Any]:
        own = Arguments((self._instance,), {}).named_objects()
        return self._function._steps.objects | own
