"""A function's traces: finds the one that serves a call, or takes another."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from dataflow.errors import DataflowError, InvalidArgumentError, UnimplementedError
from dataflow.support.gc_pause import collector_paused
from dataflow.support.progress import charge_since, stage, uncounted
from dataflow.torch import internals
from dataflow.torch.calls.step import PYTHON_VALUE, Step
from dataflow.torch.capture import nesting, optimisers
from dataflow.torch.capture.arguments import Arguments, Varying
from dataflow.torch.capture.stand_ins import Freedom, Symbolic
from dataflow.torch.capture.tracing import CannotFeed, traced
from dataflow.torch.guards import PythonState, Retrace
from dataflow.torch.refusals import Refusal
from dataflow.torch.state import store as stores
from dataflow.torch.state.cells import Cell
from dataflow.torch.state.store import Store

# A trace keeps alive the objects that it read, so few are kept for Python values that have changed.
_FOR_OTHER_VALUES = 16
_FOR_ONE_KIND = 256
_KINDS_OF_CALL = 64


class Steps:
    def __init__(self, fn: Callable[..., Any], name: str, options: dict[str, Any]) -> None:
        self.fn, self.name, self.options = fn, name, options
        self.python = PythonState(fn)
        # For each kind of call, with the one that was used last first.
        self.by_key: dict[Hashable, list[Step]] = {}
        self.count = 0
        # The objects among the arguments of the latest trace, by name.
        self.objects: dict[str, Any] = {}
        self._store: Store | None = None
        self._freedom: dict[Hashable, Freedom] = {}
        self._varying = Varying()
        self._leaves: dict[str, Any] = {}
        self._superseded: weakref.WeakSet[Cell] = weakref.WeakSet()
        self._alternates = False

    @property
    def store(self) -> Store:
        if self._store is None or not self._store.is_open:
            self._store = stores.store_for(self.options)
        return self._store

    def ready(
        self, args: Any, kwargs: dict[str, Any], drawing_as: Arguments | None = None
    ) -> tuple[Step, Arguments]:
        """The step for this call, with its state on the devices."""
        as_state: set[int] = set()
        has_missed = False
        while True:
            began = uncounted()
            call = Arguments(args, kwargs, self.python.inputs(), as_state, self._varying)
            if drawing_as:
                call.draw_as(drawing_as)
            step, reasons = self._find(call)
            charge_since("guards", began)
            if step is None and not has_missed:
                # What it learns may change how the call is taken apart.
                has_missed = True
                self._learn(call, reasons)
            elif step := step or self._traced(call, as_state):
                if not (conflicts := step.conflicts(call) - as_state):
                    self._bind(step)
                    return step, call
                as_state |= conflicts

    def raise_own(self, step: Step, call: Arguments, failure: InvalidArgumentError) -> None:
        """If a check failed in place of the function's `raise`, raise what that would have."""
        if not (failed := [x for x in step.trace.checks if x in str(failure)]):
            return
        try:
            trace = traced(self.python, call, self._freedom.get(call.outline, Freedom()), failed)
        except (DataflowError, Retrace):
            return
        optimisers.forget(trace.created_state)
        raise UnimplementedError(
            f"{failed[0]} The function catches that error itself, but the step cannot go on from "
            "there. Let the error leave the function, or use torch.where."
        )

    def _find(self, call: Arguments) -> tuple[Step | None, list[str]]:
        steps = self.by_key.get(call.key, [])
        reasons: list[str] = []
        for at, step in enumerate(steps):
            if (reason := step.mismatch(call)) is None:
                if at:
                    steps.insert(0, steps.pop(at))
                return step, reasons
            reasons.append(reason)
        return None, reasons

    def _bind(self, step: Step) -> None:
        if not self.options:
            self._store = step.binding.home() or self._store
        with internals.plain_tensors():
            step.binding.bind(self.store)

    def _learn(self, call: Arguments, reasons: list[str]) -> None:
        """No trace serves the call. What has changed may well change again."""
        before, leaves = self._leaves, dict(call.names())
        self._leaves, self.objects = leaves, call.named_objects()
        changed = [name for name, leaf in leaves.items() if before.get(name) != leaf]
        steps = self.by_key.get(call.key, [])
        reason = next(iter([*reasons, *changed]), "the type of an argument") if self.count else ""
        self.python.missed([x.trace.record for x in reversed(steps)], or_because=reason)
        for name in self.objects.keys() & changed:
            item, earlier = self.objects[name], getattr(before.get(name), "value", None)
            if type(item) is type(earlier) and nesting.is_batch(item):
                self._varying.batches.add(type(item))
        self._varying.note_texts(call.texts)
        if not steps:
            return
        freedom, trace = self._freedom.setdefault(call.outline, Freedom()), steps[0].trace
        freedom.numbers |= {at for at, x in trace.fixed_numbers.items() if call.numbers[at] != x}
        for at, (wanted, shape) in enumerate(zip(trace.shapes, call.shapes, strict=True)):
            if wanted and wanted[1:] != shape[1:]:
                freedom.images.add(at)
        outdated = [x for x, why in zip(steps, reasons, strict=True) if why is PYTHON_VALUE]
        steps[:] = [x for x in steps[:_FOR_ONE_KIND] if x not in outdated[_FOR_OTHER_VALUES:]]

    def _drop_superseded(self, new: Step) -> None:
        """Forget the traces of tensors that others have replaced, which they alone may keep alive.

        So a model or an optimiser that is made or loaded again takes over the Variables and plans.
        If forgotten tensors come back, the script goes to and fro, and all its traces are kept.
        """
        self._alternates |= not self._superseded.isdisjoint(new.binding.cells)
        if self._alternates:
            return
        current, has_dropped = new.binding.by_name(), False
        for steps in self.by_key.values():
            for at in reversed(range(len(steps))):
                pairs = steps[at].binding.by_name().items()
                if gone := {x for name, x in pairs if name in current} - set(new.binding.cells):
                    self._superseded |= gone
                    has_dropped = True
                    del steps[at]
        if has_dropped:
            gc.collect()

    def _traced(self, call: Arguments, as_state: set[int]) -> Step | None:
        """None if it should be tried again."""
        # The workers start while it is traced. With no options, its state may be elsewhere.
        if self.options or not stores.any_is_open():
            self._store = self.store
        freedom, step = self._freedom.setdefault(call.outline, Freedom()), None
        try:
            with stage("tracing"), collector_paused():
                step = Step(traced(self.python, call, freedom), self.name)
                # What the tracer leaves behind would count as references to the state.
                gc.collect(0)
                if reason := step.mismatch(call, is_new=True):
                    raise UnimplementedError(f"While it was traced, {self.name} changed {reason}.")
                if not step.conflicts(call):
                    self._drop_superseded(step)
                    self._bind(step)
        except CannotFeed as error:
            as_state |= error.indexes
            return None
        except Retrace:
            return None
        except BaseException as error:
            if step:
                step.abandon()
            if freedom.symbolic > Symbolic.NOTHING and _may_need_plain_numbers(error):
                freedom.symbolic = Symbolic(freedom.symbolic - 1)
                return None
            freedom.symbolic = Symbolic.ALL
            if isinstance(error, Refusal):
                raise UnimplementedError(str(error)).with_traceback(error.__traceback__) from None
            raise
        self.count += 1
        self.by_key[call.key] = [step, *self.by_key.pop(call.key, [])]
        for kept in (self.by_key, self._freedom):
            if len(kept) > _KINDS_OF_CALL:
                del kept[next(iter(kept))]
        return step


def _may_need_plain_numbers(error: BaseException) -> bool:
    """Some code, and some operators, fail on a symbolic size where they would take an int."""
    if isinstance(error, DataflowError):
        return isinstance(error, UnimplementedError) and not isinstance(error, Refusal)
    return isinstance(error, Exception)
