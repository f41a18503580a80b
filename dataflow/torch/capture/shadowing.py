"""Python's own functions that insist on a number's value, in forms that can do without it.

`float(loss)` must give a real float, and `max` compares. So when one of them meets a number that
only the run can tell, the trace is taken again with these among the globals of that module. Where
one has fixed a size or a count, the next trace has them.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator, Sequence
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


_SHADOWS = {
    "float": _conversion(float, torch.SymFloat, torch.sym_float),
    "int": _conversion(int, torch.SymInt, torch.sym_int),
    "max": _extreme(builtins.max, torch.sym_max),
    "min": _extreme(builtins.min, torch.sym_min),
}


Place = tuple[dict[str, Any], str]


def places_in(frame: FrameType, known: Sequence[Place]) -> list[Place]:
    """The functions that this frame may have called, and that could be shadowed too."""
    space = frame.f_globals
    taken = {name for other, name in known if other is space}
    names = (x for x in frame.f_code.co_names if x in _SHADOWS)
    return [(space, name) for name in names if name not in space and name not in taken]


@contextmanager
def shadowed(places: Iterable[Place]) -> Iterator[None]:
    with ExitStack() as stack:
        for namespace, name in places:
            if name not in namespace:
                namespace[name] = _SHADOWS[name]
                stack.callback(namespace.pop, name)
        yield
