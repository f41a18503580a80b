"""A function's state as one of our checkpoints. It passes through the script a block at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from dataflow.dtypes import as_dtype
from dataflow.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from dataflow.support import stored
from dataflow.support.file_arrays import Array, FileArray, blocks, copy
from dataflow.support.interrupts import DeferredInterrupt
from dataflow.support.progress import charged
from dataflow.torch import internals
from dataflow.torch.state import cells
from dataflow.torch.state.cells import Cell, Geometry
from dataflow.torch.state.discovery import Found, parameters_of
from dataflow.torch.types import dtype_of, tensor_of, torch_dtype
from dataflow.train import checkpoints
from dataflow.train.retention import Run
from dataflow.train.tensor_files import Layout

_RANDOM = ":random_state"
_GRAD = ":grad"
_Setting = bool | int | float | str | list[bool | int | float | None] | None


class _Optimiser(msgspec.Struct):
    """Its settings, and by each parameter's index its plain state and the keys of its tensors."""

    groups: list[dict[str, _Setting]]
    state: dict[int, dict[str, _Setting]]
    tensors: dict[int, list[str]]


class _Metadata(msgspec.Struct):
    optimisers: dict[str, _Optimiser]
    # Whether some of the state was reached through the arguments.
    needs_arguments: bool


class Saved(NamedTuple):
    """A checkpoint that has been checked and copied, and so no longer needs its file."""

    file: Path
    values: dict[str, Array]
    metadata: _Metadata


@charged("saving")
def save(found: Found, used: Collection[int], needs_arguments: bool, path: Path, run: Run) -> None:
    """`used` has the ids of the tensors that are known to be state."""
    tensors = {k: x for k, x in found.tensors.items() if k not in found.in_lists or id(x) in used}
    with internals.plain_tensors():
        tensors |= {
            k + _GRAD: x.grad for k, x in tensors.items() if x.is_leaf and x.grad is not None
        }
    optimisers = {k: _described(k, x, tensors) for k, x in found.optimisers.items()}
    tensors[_RANDOM] = torch.get_rng_state()
    tensors |= {name + _RANDOM: x.get_state() for name, x in found.generators.items()}
    metadata = msgspec.to_builtins(_Metadata(optimisers, needs_arguments), str_keys=True)
    sources, stale = _sources(tensors)

    def fill(arrays: Mapping[str, FileArray]) -> None:
        targets = {stale[name]: array for name, array in arrays.items()}
        for store in {cell.store for cell in targets}:
            assert store is not None
            store.read({cell: array for cell, array in targets.items() if cell.store is store})
        for name, array in arrays.items():
            if targets[stale[name]] is not array:
                copy(targets[stale[name]], array)

    contents = checkpoints.Contents(sources, metadata=metadata, fill=fill)
    checkpoints.write(path, path.name, contents, None, run)


def _described(name: str, optimiser: Any, tensors: dict[str, torch.Tensor]) -> _Optimiser:
    described = _Optimiser([], {}, {})
    for at, group in enumerate(optimiser.param_groups):
        described.groups.append({k: _plain(x) for k, x in group.items() if _is_setting(x)})
        tensors |= {f"{name}.groups.{at}.{k}": x for k, x in group.items() if torch.is_tensor(x)}
    for at, parameter in enumerate(parameters_of(optimiser)):
        for key, value in optimiser.state.get(parameter, {}).items():
            described.state.setdefault(at, {})
            if torch.is_tensor(value):
                described.tensors.setdefault(at, []).append(key)
                tensors[f"{name}.state.{at}.{key}"] = value
            elif _is_setting(value):
                described.state[at][key] = _plain(value)
            else:
                raise UnimplementedError(
                    f"The state {key!r} of {name} is a {type(value).__name__}, which a checkpoint "
                    "cannot hold. Use torch.save on the state_dicts."
                )
    return described


def _is_setting(value: Any) -> bool:
    items = value if isinstance(value, tuple) else [value]
    is_number = (x is None or isinstance(x, int | float | np.number) for x in items)
    return isinstance(value, str) or all(is_number)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value.item() if isinstance(value, np.number) else value


def _sources(
    tensors: Mapping[str, torch.Tensor],
) -> tuple[dict[str, Array | Layout], dict[str, Cell]]:
    """What to save, and the cells of those that only the devices have. None of these is opened."""
    sources: dict[str, Array | Layout] = {}
    stale = {}
    with internals.plain_tensors():
        for name, tensor in tensors.items():
            dtype, cell = dtype_of(tensor.dtype).dtype, cells.find(tensor)
            if not (cell and cell.is_watched and cell.is_all_of(tensor)):
                if cell:
                    cell.open()
                sources[name] = cells.array_of(tensor)
            elif not cell.is_stale:
                sources[name] = cell.array()
            elif cell.stored is not None:
                sources[name] = cell.stored
            elif cell.is_blank or not cell.nbytes:
                sources[name] = np.broadcast_to(np.zeros((), dtype), cell.layout.shape)
            else:
                sources[name], stale[name] = Layout(cell.layout.shape, dtype), cell
    return sources, stale


def load(path: Path) -> Saved:
    with checkpoints.opened(path) as checkpoint:
        metadata = _metadata(checkpoint)
        return Saved(checkpoint.file, checkpoint.values(checkpoint.names), metadata)


def restore(found: Found, saved: Saved, random_state: bool = True) -> None:
    """Set all of the state, or none."""
    restorer = _Restorer(found, saved)
    restorer.check(saved.metadata, random_state)
    with DeferredInterrupt() as interrupt, torch.inference_mode(False), torch.no_grad():
        for change in restorer.changes:
            change()
    if interrupt.is_asked:
        raise KeyboardInterrupt


def restore_random_state(saved: Saved) -> None:
    torch.set_rng_state(_tensor(saved.values[_RANDOM]))


def _metadata(checkpoint: checkpoints.Checkpoint) -> _Metadata:
    if _RANDOM not in checkpoint.names:
        raise NotFoundError(f"{checkpoint.file} was not saved by a df.torch.function.")
    with stored.decoding(checkpoint.file):
        return msgspec.convert(checkpoint.metadata, _Metadata, str_keys=True)


class _Restorer:
    """Lists the changes first, to see that every tensor fits."""

    def __init__(self, found: Found, saved: Saved) -> None:
        self._found, self._saved = found, saved
        self.changes: list[Callable[[], Any]] = []
        self._left = set(saved.values)
        self._missing: list[str] = []
        self._unlike: list[str] = []

    def check(self, metadata: _Metadata, random_state: bool) -> None:
        found = self._found
        for name, tensor in found.tensors.items():
            if name in self._left:
                may_change = name not in found.in_modules
                self._put(name, tensor, found.setters.get(name) if may_change else None)
                if name + _GRAD in self._left:
                    self._put(name + _GRAD, tensor.grad, functools.partial(setattr, tensor, "grad"))
                elif tensor.is_leaf:
                    self._later(setattr, tensor, "grad", None)
            elif name in found.in_modules:
                self._missing.append(f"'{name}' is not in the checkpoint")
        for name in sorted(self._left & found.setters.keys()):
            self._put(name, None, found.setters[name])
        for name in sorted(found.optimisers.keys() | metadata.optimisers.keys()):
            self._optimiser(name, found.optimisers.get(name), metadata.optimisers.get(name))
        self._put(_RANDOM, None, torch.set_rng_state if random_state else lambda _: None)
        for name, generator in found.generators.items():
            self._put(name + _RANDOM, None, generator.set_state)
        self._missing += [f"'{x}' is not in the function's state" for x in sorted(self._left)]
        if problems := self._missing + self._unlike:
            heading = f"{self._saved.file} does not fit the function, so nothing was restored:"
            error = NotFoundError if self._missing else InvalidArgumentError
            raise error("\n  ".join([heading, *problems[:20]]))

    def _optimiser(self, name: str, optimiser: Any, saved: _Optimiser | None) -> None:
        if optimiser is None or saved is None:
            where = "checkpoint" if saved is None else "function's state"
            self._missing.append(f"the optimiser '{name}' is not in the {where}")
            return
        parameters, groups = parameters_of(optimiser), optimiser.param_groups
        if len(saved.groups) != len(groups) or max(saved.state, default=0) >= len(parameters):
            self._unlike.append(f"the optimiser '{name}' has other parameters in the checkpoint")
            return
        for at, (group, settings) in enumerate(zip(groups, saved.groups, strict=True)):
            self._later(group.update, _settings(settings))
            for key, value in group.items():
                if f"{name}.groups.{at}.{key}" in self._left:
                    self._put(
                        f"{name}.groups.{at}.{key}",
                        value,
                        functools.partial(group.__setitem__, key),
                    )
        for at, parameter in enumerate(parameters):
            if at not in saved.state:
                self._later(optimiser.state.pop, parameter, None)
                continue
            state, keys = optimiser.state.get(parameter, {}), saved.tensors.get(at, [])
            self._later(optimiser.state.__setitem__, parameter, state)
            self._later(state.update, _settings(saved.state[at]))
            for key in state.keys() - {*keys, *saved.state[at]}:
                self._later(state.pop, key)
            for key in keys:
                put = functools.partial(state.__setitem__, key)
                self._put(f"{name}.state.{at}.{key}", state.get(key), put)

    def _later(self, change: Callable[..., Any], *arguments: Any) -> None:
        self.changes.append(functools.partial(change, *arguments))

    def _put(self, name: str, target: Any, replace: Callable[[Any], Any] | None) -> None:
        if name not in self._left:
            self._missing.append(f"'{name}' is not in the checkpoint")
            return
        self._left.remove(name)
        value = self._saved.values[name]
        kind = torch_dtype(as_dtype(value.dtype)), value.shape
        if torch.is_tensor(target) and kind == (target.dtype, target.shape):
            self._later(_overwrite, target, value)
        elif replace:
            # An optimiser's state is most of a checkpoint, and goes on to the devices.
            make = _tensor if name.endswith(_RANDOM) else _unread_tensor
            self.changes.append(lambda: replace(make(value)))
        else:
            kinds = (f"{x}{list(y)}" for x, y in ((target.dtype, target.shape), kind))
            self._unlike.append("'{}' is {}, and {} in the checkpoint".format(name, *kinds))


def _settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(x) if isinstance(x, list) else x for key, x in saved.items()}


def _tensor(value: Array) -> torch.Tensor:
    return tensor_of(np.asarray(value)).clone()


def _unread_tensor(value: Array) -> torch.Tensor:
    """A value in a file stays there, and takes no memory until Python uses the tensor."""
    if not isinstance(value, FileArray):
        return _tensor(value)
    like = torch.empty(value.shape, dtype=torch_dtype(as_dtype(value.dtype)), device="meta")
    _overwrite(tensor := cells.blank(Geometry.of(like)), value)
    return tensor


def _overwrite(target: torch.Tensor, value: Array) -> None:
    with internals.plain_tensors():
        cell = cells.find(target)
        if cell and cell.is_stale and cell.is_all_of(target):
            cell.put(value)
            return
    # An expanded buffer has several elements at one address, so each is written once.
    once = (*(slice(None) if stride else slice(1) for stride in target.stride()), ...)
    target, value = target[once], value[once]
    for index in blocks(value.shape, value.dtype.itemsize):
        target[index].copy_(tensor_of(np.asarray(value[index])))
