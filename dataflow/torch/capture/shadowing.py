"""Python's own functions that insist on a number's value, in forms that can do without it.

`float(loss)` must give a real float, `len(batch)` a real int, and `max` compares. So when the step
calls one on a symbol, the trace starts again with these among the globals of that module.
"""

from __future__ import annotations

import builtins
import dis
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from types import FrameType
from typing import Any

import torch

from dataflow.torch.symbols import SYMBOLIC


def _conversion(kind: type, symbolic: type, convert: Callable[[Any], Any]) -> type:
    class Conversion(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, kind | symbolic)

        def __getattr__(cls, name: str) -> Any:
            return getattr(kind, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is kind

        def __hash__(cls) -> int:
            return hash(kind)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            value = args[0] if args else None
            if isinstance(value, torch.Tensor):
                value = value.item()
            if isinstance(value, torch.SymBool):
                value = torch.sym_ite(value, 1, 0)
            return convert(value) if isinstance(value, SYMBOLIC) else kind(*args, **kwargs)

    return Conversion(kind.__name__, (), {})


def _extreme(original: Callable[..., Any], pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            args = (list(args[0]),)
        items = args[0] if len(args) == 1 else args
        if kwargs or not any(isinstance(x, SYMBOLIC) for x in items):
            return original(*args, **kwargs)
        return reduce(pick, items)

    return extreme


def _length(item: Any) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.dim() else len(item)


_SHADOWS = {
    "float": _conversion(float, torch.SymFloat, torch.sym_float),
    "int": _conversion(int, torch.SymInt, torch.sym_int),
    "len": _length,
    "max": _extreme(builtins.max, torch.sym_max),
    "min": _extreme(builtins.min, torch.sym_min),
}


Place = tuple[dict[str, Any], str]


class Shadow(BaseException):
    """Asks for the trace to start again. No handler of the step's own takes it for an error."""

    def __init__(self, places: list[Place], is_needed: bool) -> None:
        self.places, self.is_needed = places, is_needed


def callers_places(frame: FrameType) -> list[Place]:
    """The function that it is calling, if it can be shadowed. `max` and `min` go together."""
    instructions = list(dis.get_instructions(frame.f_code))
    call = next((x for x in reversed(instructions) if x.offset <= frame.f_lasti), None)
    if call is None or "CALL" not in call.opname or not call.positions or call.positions[2] is None:
        return []
    # A call's expression starts where the function's name does.
    loads = (x for x in instructions if x.opname == "LOAD_GLOBAL" and x.positions)
    name: Any = next((x.argval for x in loads if x.positions[::2] == call.positions[::2]), None)  # type: ignore[index]
    names: list[str] = ["max", "min"] if name in ("max", "min") else [name] * (name in _SHADOWS)
    return [(frame.f_globals, x) for x in names if x not in frame.f_globals]


@contextmanager
def shadowed(places: Iterable[Place]) -> Iterator[None]:
    with ExitStack() as stack:
        for namespace, name in places:
            if name not in namespace:
                namespace[name] = _SHADOWS[name]
                stack.callback(namespace.pop, name)
        yield
