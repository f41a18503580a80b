"""Tensors that report their next use from Python, and are ordinary again after it.

A watched tensor has a subclass with `__torch_function__`. Some code never asks a subclass:
`torch.tensor(x)`, TorchScript, and autograd as it adds to `.grad`. So it also has PyTorch's flag
for a lazy negation, which makes every operator copy it first, and that copy reports the use.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch

from dataflow.torch import internals


class Listener(Protocol):
    is_watched: bool

    def used(self, tensor: torch.Tensor, overwriting: bool) -> None:
        """Python is about to use the tensor, which must be released."""


# By the addresses of storages.
LISTENERS: dict[int, Listener] = {}
_WATCHED: dict[int, weakref.ref[torch.Tensor]] = {}
# While a trace runs, the tensors to watch again after it.
_suspended: list[list[torch.Tensor]] = []


def address_of(tensor: torch.Tensor) -> int:
    if type(tensor) is torch.Tensor:
        return internals.storage_address(tensor.untyped_storage())
    with internals.plain_tensors():
        return internals.storage_address(tensor.untyped_storage())


def watch(tensor: Any) -> None:
    if _suspended:
        _suspended[0].append(tensor)
    elif not isinstance(tensor, Watched):
        _catch_copies()
        key = id(tensor)
        _WATCHED[key] = weakref.ref(tensor, lambda _: _WATCHED.pop(key, None))
        tensor.__class__ = _watched_class(tensor.__class__)
        internals.set_negation(tensor, True)


def release(tensor: Any) -> None:
    internals.set_negation(tensor, False)
    if isinstance(tensor, Watched):
        tensor.__class__ = tensor._ordinary
        _WATCHED.pop(id(tensor), None)


def use(tensor: torch.Tensor, overwriting: bool = False) -> None:
    if listener := LISTENERS.get(address_of(tensor)):
        listener.used(tensor, overwriting)
    elif isinstance(tensor, Watched):
        release(tensor)


@contextmanager
def suspended() -> Iterator[None]:
    """A trace sees each tensor as it ordinarily is. It reads no values, so that is no use."""
    tensors = [x for known in list(_WATCHED.values()) if (x := known()) is not None]
    _suspended.append(tensors)
    try:
        for tensor in tensors:
            release(tensor)
        yield
    finally:
        _suspended.pop()
        for tensor in tensors:
            if (listener := LISTENERS.get(address_of(tensor))) and listener.is_watched:
                watch(tensor)


_ATTRIBUTES = """device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta is_nested is_quantized
    is_sparse itemsize layout nbytes ndim requires_grad retains_grad shape"""
_METHODS = """__hash__ __len__ dim element_size get_device is_complex is_contiguous
    is_floating_point ndimension nelement numel requires_grad_ size storage_offset stride"""
_READ_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    *(getattr(torch.Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(torch.is_floating_point, torch.is_complex, torch.numel),
}
_MAKES_PARAMETER = torch.nn.Parameter.__new__.__code__


class Watched:
    __slots__ = ()
    _ordinary: Any

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            _release_for_dynamo()
        if function not in _READ_NO_VALUES and (tensors := list(_among([args, kwargs]))):
            overwriting = len(tensors) == 1 and _overwrites(function, tensors[0], *args)
            for tensor in tensors:
                use(tensor, overwriting)
            if sys._getframe(1).f_code is _MAKES_PARAMETER and type(args[0]) is torch.nn.Parameter:
                # It has taken this for a subclass, whose `detach` must keep the class.
                return torch.nn.Parameter(args[0])
            return function(*args, **kwargs)
        with internals.plain_tensors():
            return function(*args, **kwargs)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._ordinary(*args, **kwargs)

    # Each of these looks at the class before it asks for a value.
    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        use(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        use(self)
        return self.__reduce_ex__(protocol)

    def __repr__(self: Any) -> str:
        use(self)
        return repr(self)

    def __hash__(self: Any) -> int:
        # `torch.jit.trace` hashes each weight first. Later it would record this file's lines.
        if sys._getframe(1).f_globals is internals.JIT_TRACER:
            use(self)
        return id(self)


@torch.compiler.assume_constant_result
def _release_for_dynamo() -> None:
    """Dynamo calls this rather than trace it, and then starts again on ordinary tensors."""
    with internals.no_modes():
        for tensor in [x for known in list(_WATCHED.values()) if (x := known()) is not None]:
            use(tensor)
    internals.restart_dynamo()


def _overwrites(function: Any, tensor: Any, *args: Any) -> bool:
    """Whether the call is sure to write all of it, as `load_state_dict` does, and to read none."""
    if not args or tensor is not args[0] or (torch.is_grad_enabled() and tensor.requires_grad):
        return False
    if function is torch.Tensor.copy_ and type(args[-1]) in (torch.Tensor, torch.nn.Parameter):
        source = args[-1]
        return (source.shape, source.layout, source.is_cpu) == (tensor.shape, torch.strided, True)
    return function is torch.Tensor.zero_


def _among(values: Any) -> Iterator[Any]:
    flat = str | bytes | range | np.ndarray | torch.Tensor | torch.UntypedStorage
    for value in values.values() if isinstance(values, Mapping) else values:
        if isinstance(value, Watched):
            yield value
        elif isinstance(value, Collection) and not isinstance(value, flat):
            yield from _among(value)


@cache
def _watched_class(ordinary: Any) -> Any:
    # With Watched as the first base, Python would refuse to change an object's class to it.
    methods = ("torch_function", "new", "deepcopy", "reduce_ex", "repr", "hash")
    namespace = {f"__{name}__": vars(Watched)[f"__{name}__"] for name in methods}
    namespace |= {"__slots__": (), "__module__": ordinary.__module__, "_ordinary": ordinary}
    return type(ordinary)(ordinary.__name__, (ordinary, Watched), namespace)


@cache
def _catch_copies() -> object:
    def before(target: torch.Tensor, source: torch.Tensor) -> None:
        for tensor in (target, source):
            if isinstance(tensor, torch.Tensor) and internals.has_memory(tensor):
                use(tensor)

    return internals.before_negated_copies(before)
