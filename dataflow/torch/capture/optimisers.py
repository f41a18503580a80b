"""Makes one trace of `optimizer.step()` serve every step of a run."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dataflow.torch import internals
from dataflow.torch.capture.patches import on_this_thread, patched
from dataflow.torch.capture.real import RealTensors
from dataflow.torch.capture.recorder import Recorder
from dataflow.torch.capture.traced import mapped
from dataflow.torch.state import cells
from dataflow.torch.state.cells import Geometry

aten = torch.ops.aten
# What schedulers change. Any other setting is a constant until it is seen to change.
_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")
# These pick among ways to compute the same, of which the plainest keeps step counts on the host.
_IMPLEMENTATIONS = ("foreach", "fused")


@dataclass(frozen=True, eq=False)
class Setting:
    """A number in a parameter group."""

    group: dict[str, Any]
    key: str
    index: int | None = None

    def value(self) -> Any:
        value = self.group[self.key]
        return value if self.index is None else value[self.index]


class Optimisers:
    def __init__(self, recorder: Recorder, real: RealTensors, is_symbolic: bool) -> None:
        self._recorder, self._real, self._is_symbolic = recorder, real, is_symbolic
        self.watch: Any = None
        self.seen: dict[Optimizer, None] = {}
        # The state that the trace has made, to take away if the call fails.
        self.created: list[tuple[Optimizer, torch.Tensor]] = []
        self._steps: list[ExitStack] = []

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        with ExitStack() as stack:
            for register, ours in (
                (register_optimizer_step_pre_hook, self._begin),
                (register_optimizer_step_post_hook, self._end),
            ):
                stack.callback(register(on_this_thread(lambda *_: None, ours)).remove)
            try:
                yield
            finally:
                while self._steps:
                    self._steps.pop().close()

    def _begin(self, _: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if isinstance(optimizer, torch.optim.LBFGS):
            self._recorder.refuse(
                "LBFGS decides in Python how often to run its closure. Decorate the closure, and "
                "call `optimizer.step(closure)` outside."
            )
        self.seen[optimizer] = None
        self._steps.append(stack := ExitStack())
        stack.enter_context(patched(self._recorder.sources, "is_updating", True))
        is_pytorchs = type(optimizer).step.__module__.startswith("torch.optim.")
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not (is_pytorchs and closure):
            self._prepare(optimizer, stack, is_pytorchs)
            return None

        def closure_first() -> Any:
            with patched(self._recorder.sources, "is_updating", False):
                loss = closure()
            self._prepare(optimizer, stack, is_pytorchs)
            return loss

        return (optimizer,), {"closure": closure_first}

    def _prepare(self, optimizer: Optimizer, stack: ExitStack, is_pytorchs: bool) -> None:
        if is_pytorchs:
            # To a compiler they give step counts as tensors, which would put those on the devices.
            stack.enter_context(internals.compiling(False))
            with self.watch.paused(), torch.no_grad():
                self._create_state(optimizer)
        for group in optimizer.param_groups:
            for key in _SCHEDULED if self._is_symbolic else ():
                self._swap(stack, group, key, self._symbolic)
            for key in _IMPLEMENTATIONS if is_pytorchs else ():
                if group.get(key):
                    self._swap(stack, group, key, lambda *_: False)
        for state in optimizer.state.values():
            for key, value in state.items() if isinstance(state, dict) else ():
                self._real.families[id(value)] = optimizer, key

    def _end(self, *_: Any) -> None:
        self._steps.pop().close()

    def _swap(self, stack: ExitStack, group: dict[str, Any], key: str, change: Any) -> None:
        if key not in group or self.watch.has_written(group, key):
            return
        before = group[key]
        if (during := change(group, key)) is before:
            return

        def restore() -> None:
            is_changed = group.get(key) is not during
            group[key] = before
            self.watch.release(group, key)
            if is_changed:
                self._recorder.refuse(f"The optimiser's step changes its own {key!r}.")

        self.watch.manage(group, key)
        group[key] = during
        stack.callback(restore)

    def _symbolic(self, group: dict[str, Any], key: str) -> Any:
        value, new = group[key], self._recorder.numbers.input
        if _is_number(value):
            return new(float(value), Setting(group, key))
        if isinstance(value, tuple | list) and all(map(_is_number, value)):
            return tuple(new(float(x), Setting(group, key, at)) for at, x in enumerate(value))
        return value

    def _create_state(self, optimizer: Any) -> None:
        """Do for real what the first step would, so that it is like every other."""
        for group in optimizer.param_groups:
            fresh = [
                p for p in group["params"] if p.grad is not None and not optimizer.state.get(p)
            ]
            if not fresh or group.get("differentiable"):
                continue
            self.created += [(optimizer, p) for p in fresh]
            if isinstance(optimizer, torch.optim.SGD):
                # Its first step copies the gradient, which is the same as adding it to zeros.
                momentum = group["momentum"]
                if _is_number(momentum) and momentum != 0 and group["dampening"] == 0:
                    for p in fresh:
                        with internals.no_modes():
                            optimizer.state[p]["momentum_buffer"] = _zeros_like(p)
            elif initialise := internals.state_initialiser(optimizer):
                lists: list[Any] = [
                    [] for _ in range(len(inspect.signature(initialise).parameters) - 1)
                ]
                if not any(isinstance(x, torch.SymFloat) for x in group.values()):
                    with patched(self._recorder, "bypass", _for_real):
                        initialise(group | {"params": fresh}, *lists)


def forget(created: list[tuple[Optimizer, torch.Tensor]]) -> None:
    for optimizer, parameter in created:
        optimizer.state.pop(parameter, None)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _zeros_like(like: torch.Tensor) -> torch.Tensor:
    shaped = torch.empty_like(_shape_only(like))
    return cells.blank(Geometry.of(shaped))


def _shape_only(item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    shape, strides = ([int(x) for x in each] for each in (item.shape, item.stride()))
    return torch.empty_strided(shape, strides, dtype=item.dtype, device="meta")


def _for_real(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """The state's first values are fills, which take only a shape from the gradients."""
    with internals.no_modes():
        if operator is aten.zeros_like.default and kwargs.get("dtype") is None:
            return _zeros_like(args[0])
        if operator.overloadpacket in (aten.full_like, aten.ones_like, aten.new_zeros):
            return operator(*mapped(_shape_only, args), **kwargs | {"device": torch.device("cpu")})
        return operator(*args, **kwargs)
