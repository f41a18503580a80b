"""Operators that write their operands, as the pure operators that give the new values."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from dataflow.torch import internals
from dataflow.torch.capture.traced import Value
from dataflow.torch.symbols import surely_equal

if TYPE_CHECKING:
    from dataflow.torch.capture.recorder import Recorder

aten = torch.ops.aten


def mutate(recorder: Recorder, operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Record the writes, and give the results that are not among the operands."""
    if operator is aten.copy_.default:
        _assign(recorder, args[0], args[1], is_copy=True)
        return []
    pure = _pure_form(operator)
    if pure is None:
        recorder.refuse(f"{operator} writes its operands, and has no form that does not.")
    arguments = operator._schema.arguments
    given = dict(zip((x.name for x in arguments), args, strict=False)) | kwargs
    targets: list[Any] = [given.get(x.name) for x in arguments if _is_written(x)]
    kwargs = {x.name: kwargs[x.name] for x in arguments if x.name in kwargs and not x.is_out}
    is_out = any(x.is_out for x in arguments)
    if is_out and "dtype" not in kwargs and _takes_dtype(pure):
        kwargs["dtype"] = targets[0].meta.dtype
    # One whose defaults differ from its pure form's must be given them.
    defaults = [x.default_value for x in arguments[len(args) :] if not x.kwarg_only]
    results = recorder.apply(pure, *args, *defaults, **kwargs)
    results = [results] if len(pure._schema.returns) == 1 else list(results)
    count = len(results) - len(targets)
    for target, new in zip(targets, results[count:], strict=True):
        pairs = zip(target, new, strict=True) if isinstance(target, list) else [(target, new)]
        for old, value in pairs:
            if old is not None:
                _assign(recorder, old, value, may_resize=is_out)
    return results[:count]


def _assign(
    recorder: Recorder, target: Value, new: Any, is_copy: bool = False, may_resize: bool = False
) -> None:
    dtype, shape = target.meta.dtype, target.meta.shape
    if not isinstance(new, Value):
        new = recorder.apply(aten.scalar_tensor.default, new, dtype=dtype)
    if new.meta.dtype != dtype:
        if not (is_copy or torch.can_cast(new.meta.dtype, dtype)):
            raise RuntimeError(
                f"result type {new.meta.dtype} can't be cast to the desired output type {dtype}"
            )
        new = recorder.apply(aten._to_copy.default, new, dtype=dtype)
    given = new.meta.shape
    if len(given) != len(shape) or not all(map(surely_equal, given, shape)):
        if may_resize and given != shape:
            recorder.resize(target, new)
            return
        if not is_copy:
            torch._check(
                len(given) == len(shape) and all(a == b for a, b in zip(given, shape, strict=True)),
                lambda: f"output with shape {shape} doesn't match the broadcast shape {given}",
            )
        new = recorder.apply(aten.expand.default, new, list(shape))
    recorder.write(target, new)


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def _takes_dtype(operator: Any) -> bool:
    return any(x.name == "dtype" and x.kwarg_only for x in operator._schema.arguments)


def _signature(operator: Any) -> list[tuple[str, bool]]:
    options = ("dtype", "layout", "device", "pin_memory", "memory_format")
    arguments = operator._schema.arguments
    kept = (x for x in arguments if not (x.is_out or (x.kwarg_only and x.name in options)))
    return [(str(x.type), x.kwarg_only) for x in kept]


@cache
def _pure_form(operator: Any) -> Any:
    namespace, _, name = operator._schema.name.partition("::")
    base = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for candidate in (f"{base}_functional", base):
        packet = getattr(getattr(torch.ops, namespace), candidate, None)
        for overload in internals.overloads(packet) if packet else ():
            if not overload._schema.is_mutable and _signature(overload) == _signature(operator):
                return overload
    return None
