"""A backward pass that starts outside a function, and reaches its results.

The call keeps no activations. A second function runs the first again on the devices, from the same
arguments, state and seed, and gives autograd the gradients. It leaves nothing else behind.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from dataflow.errors import UnimplementedError
from dataflow.torch import internals
from dataflow.torch.calls.cache import Steps
from dataflow.torch.capture import autocast, nesting
from dataflow.torch.capture.arguments import Arguments
from dataflow.torch.capture.nesting import Container, Leaf
from dataflow.torch.capture.trace import Trace
from dataflow.torch.guards.code import users_line
from dataflow.torch.state.cells import LOCK
from dataflow.torch.types import tensor_of

with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), requires_grad=True, device="cpu")


class Backward:
    """For the calls that one trace serves."""

    def __init__(self, forward: Steps, trace: Trace) -> None:
        self.python, self.trace = forward.python, trace
        awaited = {at for at, x in enumerate(trace.tensors) if x.awaits_backward}
        returned = set(_indexes(trace.result)) if trace.overwritten is not None else set()
        self.results, self._others = sorted(awaited & returned), sorted(awaited - returned)
        written = [known() for known, _ in trace.overwritten or ()]
        skipped = set(map(id, written))
        self.state = list(
            {id(x): x for x in trace.state_tensors() if id(x) not in skipped}.values()
        )
        self.weights = [x for x in self.state if x.requires_grad]
        gradients = _differentiated(forward.fn, trace.result, self.results, self.weights, written)
        self.steps = Steps(gradients, f"{forward.name}_backward", forward.options)

    def tie(self, call: Arguments, tensors: list[Any], outputs: dict[int, Any]) -> None:
        """Give a place in autograd's graph to each of a call's tensors that should have one."""
        with internals.plain_tensors(), torch.enable_grad():
            if self._others:
                _tie(tensors, self._others, _refuse_others, ())
            if self.results:
                pending = _Pending(self, call, outputs)
                _tie(tensors, self.results, pending.gradients, pending.leaves)


class _Pending:
    """One call, until its backward pass."""

    def __init__(self, backward: Backward, call: Arguments, outputs: dict[int, Any]) -> None:
        self._backward, self._call, self._autocast = backward, call, autocast.as_now()
        self._earlier = [np.asarray(outputs[x]) for _, x in backward.trace.overwritten or ()]
        self._inputs, self._versions = backward.python.inputs(), self._counted_writes()
        self._trained = [at for at, x in enumerate(call.tensors) if x.requires_grad]
        self.leaves = [*backward.weights, *(call.tensors[at] for at in self._trained)]

    def gradients(self, given: Sequence[Any]) -> Sequence[Any]:
        backward, call = self._backward, self._call
        if not self.leaves:
            return ()
        if torch.is_grad_enabled():
            _refuse("cannot be differentiated again")
        with LOCK, torch.enable_grad(), self._autocast():
            self._require_same_call()
            tensors = list(call.tensors)
            for at in self._trained:
                if not call.is_state[at]:
                    tensors[at] = tensors[at].detach().requires_grad_()
            trained = [tensors[at] for at in self._trained]
            earlier = list(map(tensor_of, self._earlier))
            arguments = *call.rebuilt(tensors), trained, list(given), earlier
            step, again = backward.steps.ready(arguments, {}, drawing_as=call)
            if any(map(operator.gt, _count_effects(step.trace), _count_effects(backward.trace))):
                _refuse("would run a hook that changes Python's objects")
            return step.run(again, has_effects=False)

    def _counted_writes(self) -> list[int | None]:
        return list(map(internals.writes_to, (*self._backward.state, *self._call.tensors)))

    def _require_same_call(self) -> None:
        backward, call = self._backward, self._call
        with internals.plain_tensors():
            if self._counted_writes() != self._versions:
                _refuse("needs a tensor that has been written since the call")
            is_same = all(map(operator.is_, backward.python.inputs(), self._inputs))
            if not (is_same and backward.trace.record.holds()):
                _refuse("needs a Python value that has changed since the call")
            if max(self._trained, default=-1) >= call.own_tensors:
                _refuse("leads to a tensor that an earlier call stored")
            given = (call.tensors[at] for at in self._trained if call.is_state[at])
            if any(map(internals.has_hooks, (*backward.weights, *given))):
                _refuse("would run a weight's hooks twice")


def _differentiated(
    fn: Callable[..., Any], outline: Any, results: list[int], weights: list[Any], written: list[Any]
) -> Callable[..., Any]:
    def gradients(args: Any, kwargs: Any, trained: Any, given: Any, earlier: Any) -> Any:
        latest = [x.clone() for x in written]
        _assign(written, earlier)
        found = dict(_tensors(outline, fn(*args, **kwargs)))
        pairs = [(found[at], x) for at, x in zip(results, given, strict=True) if x is not None]
        roots, seeds = zip(*pairs, strict=True)
        with torch.autocast("cpu", enabled=False):
            answer = torch.autograd.grad(roots, [*weights, *trained], seeds, allow_unused=True)
        # The trace then has no write to them.
        _assign(written, latest)
        return answer

    return gradients


def _assign(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def _indexes(outline: Any) -> Iterator[int]:
    if type(outline) is Leaf and outline.kind == "tensor":
        yield outline.at
    elif type(outline) is Container:
        for item in outline.items:
            yield from _indexes(item)


def _tensors(outline: Any, result: Any) -> Iterator[tuple[int, Any]]:
    if type(outline) is Leaf and outline.kind == "tensor":
        yield outline.at, result
    elif type(outline) is Container:
        for pair in zip(outline.items, nesting.contents(result)[2], strict=True):
            yield from _tensors(*pair)


def _count_effects(trace: Trace) -> tuple[int, int]:
    return len(trace.record.effects), len(trace.effects)


def _tie(tensors: list[Any], indexes: list[int], gradients: Any, leaves: Sequence[Any]) -> None:
    tied = _Node.apply(gradients, [tensors[at] for at in indexes], _ANCHOR, *leaves)
    for at, tensor in zip(indexes, tied, strict=True):
        tensors[at] = tensor


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: Any, results: list[Any], *_: Any) -> Any:
        context.gradients = gradients
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *given: Any) -> Any:
        if all(x is None for x in given):
            return (None,) * len(context.needs_input_grad)
        return None, None, None, *context.gradients(given)


def _refuse_others(_: Any) -> NoReturn:
    """Detached, these would silently give no gradient to the weights that they came from."""
    _refuse("reaches a tensor that it stored, or it writes weights, gradients or arguments")


def _refuse(problem: str) -> NoReturn:
    file, line = users_line()
    raise UnimplementedError(
        f"{file}:{line}: This backward pass through a df.torch.function {problem}. Call "
        '`backward()` inside the function, or wrap the model in torch.compile(backend="dataflow").'
    )
