"""Names the tensors and optimisers that a function can reach, without calling it.

A name is the shortest way there in the script's own words, such as `model.fc.weight`. So another
process that runs the same script gives the same names.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from dataflow.torch.guards.code import is_installed

_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
_PLAIN = (str, bytes, int, float, complex, type, Dataset, DataLoader)
Setter = Callable[[Any], None]


@dataclass
class Found:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    optimisers: dict[str, Optimizer] = field(default_factory=dict)
    generators: dict[str, torch.Generator] = field(default_factory=dict)
    # The names of modules' parameters and buffers, and of tensors in lists, which may be a history.
    in_modules: set[str] = field(default_factory=set)
    in_lists: set[str] = field(default_factory=set)
    # What puts another tensor at a name that holds a tensor or None.
    setters: dict[str, Setter] = field(default_factory=dict)

    def ids(self) -> set[int]:
        """Of all its tensors, with those that its optimisers hold."""
        states = (x for each in self.optimisers.values() for x in each.state.values())
        groups = (x for each in self.optimisers.values() for x in each.param_groups)
        held = (x for each in (*states, *groups, self.tensors) for x in each.values())
        return set(map(id, held))


def discover(roots: Mapping[str, Any]) -> Found:
    found, seen = Found(), {}
    pending = deque((name, value, False) for name, value in roots.items())
    while pending:
        name, item, is_listed = pending.popleft()
        if item is None or isinstance(item, _PLAIN) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            found.tensors[name] = item
            found.in_lists.update([name] * is_listed)
        elif isinstance(item, torch.Generator):
            found.generators[name] = item
        elif isinstance(item, Optimizer):
            found.optimisers[name] = item
        else:
            for step, value, setter in _members(item):
                path = f"{name}.{step}" if name and step else name or step
                pending.append((path, value, is_listed or isinstance(item, list | deque)))
                if value is None or isinstance(value, torch.Tensor):
                    found.setters |= {path: setter} if setter else {}
                    if isinstance(item, torch.nn.Module) and step not in vars(item):
                        found.in_modules.add(path)
    for name, optimiser in found.optimisers.items():
        for at, parameter in enumerate(parameters_of(optimiser)):
            if id(parameter) not in seen:
                seen[id(parameter)] = found.tensors[f"{name}.params.{at}"] = parameter
                found.in_modules.add(f"{name}.params.{at}")
    found.in_lists -= found.in_modules
    return found


def parameters_of(optimiser: Optimizer) -> list[torch.Tensor]:
    return [x for group in optimiser.param_groups for x in group["params"]]


def _members(item: Any) -> Iterator[tuple[str, Any, Setter | None]]:
    if isinstance(item, FunctionType):
        yield from _variables(item)
    elif isinstance(item, MethodType):
        yield from (("self", item.__self__, None), ("", item.__func__, None))
    elif isinstance(item, functools.partial):
        yield from (("", item.func, None), ("args", item.args, None), ("", item.keywords, None))
    elif isinstance(item, dict):
        for key, value in item.items():
            if isinstance(key, str | int):
                yield str(key), value, functools.partial(item.__setitem__, key)
    elif isinstance(item, list | tuple | deque):
        yield from ((str(at), value, None) for at, value in enumerate(item))
    elif type(item).__module__.startswith(("dataflow.", "workers.")):
        yield "", getattr(item, "__wrapped__", None), None
    elif not isinstance(item, ModuleType):
        yield from _attributes(item)


def _attributes(item: Any) -> Iterator[tuple[str, Any, Setter | None]]:
    attributes = dict(getattr(item, "__dict__", {}))
    if isinstance(item, torch.nn.Module):
        for members in _MODULE_MEMBERS:
            attributes |= attributes.pop(members)
    for name, value in attributes.items():
        yield name, value, functools.partial(setattr, item, name)
    # The user's own methods may use globals.
    for kind in type(item).__mro__:
        for name, method in vars(kind).items():
            if isinstance(method, FunctionType) and not is_installed(method.__code__.co_filename):
                yield name, method, None


def _variables(function: FunctionType) -> Iterator[tuple[str, Any, Setter | None]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    yield "defaults", (*(function.__defaults__ or ()), function.__kwdefaults__), None
    if is_installed(code.co_filename):
        return
    names = dict.fromkeys(_names(code))
    spaces = deque([("", function.__globals__)])
    while spaces:
        prefix, space = spaces.popleft()
        for name in (x for x in names if x in space):
            value = space[name]
            if not isinstance(value, ModuleType):
                yield prefix + name, value, functools.partial(space.__setitem__, name)
            elif not (prefix or is_installed(getattr(value, "__file__", None) or "<frozen ")):
                spaces.append((f"{name}.", vars(value)))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
