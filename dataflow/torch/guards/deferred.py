"""Calls that a step makes only for their effect: `print`, logging and a scheduler's `step`.

While a step is traced each is replaced by a function that notes the call, to be made after every
run. Other threads, and code that is not watched, get the real one.
"""

import builtins
import contextlib
import functools
import logging
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from dataflow.torch.guards.code import users_line, works_for_the_step
from dataflow.torch.guards.effects import Effect
from dataflow.torch.guards.events import Events
from dataflow.torch.guards.kinds import SYMBOLS, Kind, kind_of
from dataflow.torch.guards.ledger import Ledger
from dataflow.torch.guards.places import Item, Probe
from dataflow.torch.guards.refusals import DO_IT_OUTSIDE, refusal
from dataflow.torch.guards.symbols import nested

# What a scheduler may set in a parameter group.
_SCHEDULED = ("lr", "momentum", "betas")


class Deferred:
    def __init__(self, ledger: Ledger, events: Events) -> None:
        self._ledger, self._events = ledger, events
        self._stdout = sys.stdout
        self.calls: list[Effect] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        replacements: list[tuple[Any, str, Callable[..., Any]]] = [
            (builtins, "print", self._print),
            (logging.Logger, "handle", self._handle),
            (logging.Logger, "isEnabledFor", self._is_enabled_for),
            *((cls, "step", self._step) for cls in _schedulers() if "step" in vars(cls)),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in replacements:
                real = getattr(owner, name)
                setattr(owner, name, self._diverted(real, replacement))
                stack.callback(setattr, owner, name, real)
            yield

    def _diverted(self, real: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
        def divert(*args: Any, **kwargs: Any) -> Any:
            if self._is_the_steps(sys._getframe(1)):
                return replacement(real, *args, **kwargs)
            return real(*args, **kwargs)

        # With no `__wrapped__`, the arguments count as read in full.
        functools.update_wrapper(divert, real)
        del divert.__wrapped__  # type: ignore[attr-defined]
        return divert

    def _is_the_steps(self, caller: Any) -> bool:
        if not self._events.listening or (self._events.muted and self._events.is_apart):
            return False
        muted = self._events.muted
        if muted is None:
            return works_for_the_step(caller)
        return muted.f_globals is vars(logging) and works_for_the_step(muted.f_back)

    def _defer(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.calls.append(Effect(function, arguments, users_line()))

    def _print(self, real: Any, *values: Any, **options: Any) -> None:
        if sys.stdout is not self._stdout:
            options.setdefault("file", sys.stdout)
        if options.get("file") is None or self._ledger.is_old(options["file"]):
            shown = [_as_of_now(value) if _varies(value) else str(value) for value in values]
            self._defer(_print, shown, options)
        elif _varies(values):
            raise refusal("prints a value that is not known yet to a buffer", DO_IT_OUTSIDE)
        else:
            # The step may read back what it prints to a buffer of its own.
            real(*values, **options)

    def _handle(self, real: Any, logger: logging.Logger, record: logging.LogRecord) -> None:
        if _varies([record.msg, record.args]):
            record.msg, record.args = _as_of_now(record.msg), _as_of_now(record.args)
        else:
            record.msg, record.args = record.getMessage(), ()
        self._ledger.adopt(logger, logger.name)
        self._defer(_log, logger, vars(record))

    def _is_enabled_for(self, real: Any, logger: logging.Logger, level: int) -> bool:
        place = Probe(logger, _enabled_for(level), f"the level of the logger '{logger.name}'")
        self._ledger.reads[place.identity] = place
        return real(logger, level)

    def _step(self, real: Any, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
        if not self._ledger.is_old(scheduler):
            real(scheduler, *args, **kwargs)
            return
        self._defer(_step, real, scheduler, _as_of_now(args), _as_of_now(kwargs))
        places = [Item(vars(scheduler), name, "") for name in vars(scheduler)]
        groups = scheduler.optimizer.param_groups
        places += [Item(group, name, "") for group in groups for name in _SCHEDULED]
        call = f"{self._ledger.name(scheduler)}.step()"
        self._ledger.outdated.update((place.identity, call) for place in places)


def _schedulers(cls: type = LRScheduler) -> set[type]:
    return {cls}.union(*map(_schedulers, cls.__subclasses__()))


@functools.cache
def _enabled_for(level: int) -> Callable[[logging.Logger], bool]:
    return operator.methodcaller("isEnabledFor", level)


def _varies(value: Any) -> bool:
    return any(kind_of(leaf) is Kind.TENSOR or type(leaf) in SYMBOLS for leaf in nested(value))


def _as_of_now(value: Any) -> Any:
    """The value, safe from what the rest of the step does in place."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {key: _as_of_now(item) for key, item in value.items()}
    return type(value)(map(_as_of_now, value)) if type(value) in (list, tuple) else value


def _print(values: list[Any], options: dict[str, Any]) -> None:
    print(*values, **options)


def _log(logger: logging.Logger, fields: dict[str, Any]) -> None:
    now = logging.makeLogRecord({})
    times = {name: getattr(now, name) for name in ("created", "msecs", "relativeCreated")}
    logger.handle(logging.makeLogRecord(fields | times))


def _step(real: Any, scheduler: LRScheduler, args: Any, kwargs: Any) -> None:
    real(scheduler, *args, **kwargs)
