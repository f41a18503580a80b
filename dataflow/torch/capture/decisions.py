"""Where the step's Python needs a value that only the data can tell, as in `if mask.any():`.

If it follows from the batch alone, the host works it out before each call, and it picks the trace.
If one branch can only raise, the trace takes the other, and the run checks that it may. Any other
is refused.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from dataflow.torch import internals
from dataflow.torch.capture import shadowing
from dataflow.torch.capture.patches import on_this_thread, patched
from dataflow.torch.capture.recorder import Recorder
from dataflow.torch.guards.code import Role, role
from dataflow.torch.symbols import SYMBOLIC, fixed

aten = torch.ops.aten
_BY_STRIDES = (aten.as_strided.default, aten.as_strided_scatter.default)
# The graph has no clones, so a view may meet strides that do not allow it.
_ON_ANY_STRIDES: dict[Any, Any] = {
    x.default: aten.reshape.default for x in (aten.view, aten._unsafe_view)
}
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD")
_CONVERSIONS = ("__bool__", "__float__", "__index__", "__int__", "__len__")


@dataclass(frozen=True, eq=False)
class OfBatch:
    """A number, as the operators that give it from a call's tensors."""

    feeds: Mapping[Node, int]
    constants: Mapping[Node, torch.Tensor]
    # The graph's own nodes may be erased.
    steps: Sequence[tuple[Node, Any, Any, Any]]

    def of(self, tensors: Sequence[torch.Tensor]) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            values = {**self.constants, **{node: tensors[at] for node, at in self.feeds.items()}}
            for node, function, *operands in self.steps:
                args, kwargs = map_arg(operands, values.__getitem__)
                values[node] = function(*args, **kwargs)
        return values[self.steps[-1][0]]


class Decisions:
    def __init__(
        self,
        recorder: Recorder,
        tensors: Sequence[torch.Tensor],
        constants: Mapping[Node, torch.Tensor],
        raising: Collection[str],
        keeps_symbols: bool,
    ) -> None:
        """`raising` has the messages of the checks that are known to fail."""
        self._recorder, self._tensors, self._constants = recorder, tensors, constants
        self._raising, self._keeps_symbols = raising, keeps_symbols
        self.feeds: dict[Node, int] = {}
        self.paused: Callable[[], Any]
        # The first that could not be made. The code may have caught its error.
        self.failure: Exception | None = None
        self.checks: list[str] = []

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind in (torch.Tensor, *SYMBOLIC):
                for name in filter(lambda x: hasattr(kind, x), _CONVERSIONS):
                    ours = on_this_thread(getattr(kind, name), self._convert)
                    stack.enter_context(patched(kind, name, ours))
            yield

    def _convert(self, original: Callable[[Any], Any], value: Any) -> Any:
        caller, name, number = sys._getframe(2), original.__name__, value
        if role(caller) not in (Role.WATCHED, Role.AS_CALLER):
            return original(value)
        if isinstance(value, torch.Tensor):
            is_length = name == "__len__"
            if not (value.dim() if is_length else value.numel() == 1):
                return original(value)
            number = value.shape[0] if is_length else value.item()
        if name == "__bool__" and not isinstance(number, bool | torch.SymBool):
            # PyTorch's own would fix the number, where only whether it is zero matters.
            number = number != 0
        if fixed(number) is None:
            self._try_shadows(caller, name, number)
        try:
            if name == "__len__":
                return int(number)
            return bool(number) if name == "__bool__" else original(value)
        except internals.DataDependent as error:
            if (result := self._decided(caller, name, number)) is not None:
                return result
            self.failure = self.failure or error
            raise

    def _try_shadows(self, caller: FrameType, name: str, number: Any) -> None:
        is_needed = not self._recorder.numbers.is_known(number)
        if is_needed or (self._keeps_symbols and name != "__bool__"):
            with self.paused():
                places = shadowing.callers_places(caller) if role(caller) is Role.WATCHED else []
            if places:
                raise shadowing.Shadow(places, is_needed)

    def _decided(self, caller: FrameType, name: str, number: Any) -> Any:
        """None if it cannot be."""
        if name == "__float__":
            return None
        with self.paused():
            if (value := self._from_batch(number.node.expr)) is not None:
                if name == "__bool__" and _raising_outcome(caller) == bool(value):
                    self._recorder.is_explaining = True
                return bool(value) if name == "__bool__" else int(value)
            raises_if = _raising_outcome(caller) if name == "__bool__" else None
            if raises_if is None:
                return None
            message = f"The check at {caller.f_code.co_filename}:{caller.f_lineno} failed "
            message += f"(check {len(self.checks) + 1})."
            self.checks.append(message)
            if message in self._raising:
                return raises_if
            test = number.node.expr
            self._recorder.scalars.require(~test if raises_if else test, message)
            return not raises_if

    def _from_batch(self, expression: Any) -> Any:
        numbers = self._recorder.numbers
        hints = internals.hints(numbers.environment)
        sources = {
            x: self._source(numbers.of_expression(x))
            for x in expression.free_symbols - hints.keys()
        }
        if None in sources.values():
            return None
        try:
            with internals.no_modes():
                hints |= {
                    x: sympy.sympify(source.of(self._tensors)) for x, source in sources.items()
                }
            value = expression.xreplace(hints)
        except (RuntimeError, IndexError, TypeError):
            return None
        if value.is_Float:
            return None
        is_test = not isinstance(value, sympy.Expr)
        fact = (expression if value else ~expression) if is_test else sympy.Eq(expression, value)
        numbers.note_decision(fact, sources)
        return value

    def _source(self, result: Node) -> Any:
        """None unless it follows from the batch alone."""
        feeds, constants, seen, pending = {}, {}, set(), [result]
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            if node in self.feeds:
                feeds[node] = self.feeds[node]
            elif node in self._constants:
                constants[node] = self._constants[node]
            elif node.op == "placeholder" or "draw" in node.meta or node.target in _BY_STRIDES:
                return None
            pending += node.all_input_nodes
        nodes = (x for x in sorted(seen) if x.op != "placeholder")
        steps = [(x, _ON_ANY_STRIDES.get(x.target, x.target), x.args, x.kwargs) for x in nodes]
        return OfBatch(feeds, constants, steps)


def _raising_outcome(frame: FrameType) -> bool | None:
    """The outcome of the test that the frame is at, from which every way leads to a `raise`."""
    instructions = list(dis.get_instructions(frame.f_code))
    index = {x.offset: at for at, x in enumerate(instructions)}
    at = index[frame.f_lasti]
    at += instructions[at].opname == "TO_BOOL"
    jump = instructions[at]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("_TRUE", "_FALSE"))):
        return None
    jumps_if = jump.opname.endswith("_TRUE")
    for start, outcome in ((at + 1, not jumps_if), (index[jump.argval], jumps_if)):
        pending, seen = [start], set()
        while pending:
            each = instructions[step := pending.pop()]
            if each.opname.startswith(("RETURN", "RERAISE", "YIELD")) or step == at:
                break
            if each.opname != "RAISE_VARARGS" and step not in seen:
                seen.add(step)
                pending += [index[each.argval]] if each.opcode in dis.hasjrel else []
                pending += [] if each.opname.startswith(_ALWAYS_JUMP) else [step + 1]
        else:
            return outcome
    return None
