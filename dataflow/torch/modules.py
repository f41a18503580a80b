"""A decorated module, which is a module too, and so can take the place of the one that it wraps.

The two share one `__dict__`. So they have the same parameters, hooks, mode and `state_dict` keys.
"""

from __future__ import annotations

import copy
from functools import cache
from typing import Any

import torch

from dataflow.torch.capture.tracing import is_tracing


def decorated(function: Any) -> torch.nn.Module:
    """`function` is the Function of a module."""
    module = function.__wrapped__
    kind: type = type(module)
    twin: Any = object.__new__(_class_for(kind))
    object.__setattr__(twin, "__dict__", vars(module))
    object.__setattr__(twin, "_dataflow_function", function)
    return twin


def _member(name: str) -> property:
    return property(lambda twin: getattr(twin._dataflow_function, name))


@cache
def _class_for(kind: Any) -> type:
    def call(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            # The caller's guards are on the object that it knows.
            return kind.__call__(twin, *args, **kwargs)
        return twin._dataflow_function(*args, **kwargs)

    namespace = {
        "__slots__": ("_dataflow_function",),
        "__module__": kind.__module__,
        "__call__": torch.compiler.disable(call),
        # A slice of a Sequential makes another of its class.
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "__reduce_ex__": lambda twin, _: (decorated, (twin._dataflow_function,)),
        "__deepcopy__": lambda twin, memo: decorated(copy.deepcopy(twin._dataflow_function, memo)),
        **{name: _member(name) for name in ("plan", "restore", "save", "session")},
    }
    return type(kind)(kind.__name__, (kind,), namespace)
