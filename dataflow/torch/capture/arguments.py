"""One call's arguments, taken apart."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from dataflow.errors import UnimplementedError
from dataflow.torch.capture import nesting
from dataflow.torch.capture.nesting import Container, Leaf
from dataflow.torch.state import cells
from dataflow.torch.state.watched import Watched

_leaf = lru_cache(maxsize=1024)(Leaf)


class Arguments:
    """Calls with one `key` differ only in their tensors' sizes and values, and in their numbers.

    A tensor is fed, unless it is among `as_state`, a parameter, or has its value on the devices.
    Objects of the classes in `batches` are taken apart as dataclasses are.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        extra: Sequence[Any],
        as_state: Collection[int] = (),
        batches: Collection[type] = (),
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[float] = []
        # Each after those inside it.
        self.containers: list[Any] = []
        # The caller's own tensors and arrays.
        self.sources: list[Any] = []
        self._positions: dict[int, Leaf] = {}
        self._batches = batches
        self._seeds: dict[torch.Generator, int] = {}
        self.outline = self._visit((args, kwargs), 0)
        self.own_numbers, self.own_tensors = len(self.numbers), len(self.tensors)
        self.extra = [self._visit(x, 0) for x in extra]
        self.is_state = [at in as_state or _is_state(x) for at, x in enumerate(self.tensors)]
        kinds: list[Any] = [(x.dtype, x.dim(), x.requires_grad, x.is_leaf) for x in self.tensors]
        if any(self.is_state):
            # A parameter has a gradient, hooks and an optimiser's state of its own.
            trained = (
                x for x in self.tensors if isinstance(x, torch.nn.Parameter) or x.requires_grad
            )
            kinds += [nesting.Identity(x) for x in trained if _is_state(x) or as_state]
        self.key: Hashable = (self.outline, *self.extra, *self.is_state, *kinds)
        self.shapes = tuple([x.shape for x in self.tensors])

    @cached_property
    def seed(self) -> int:
        """Of all the call's random numbers. A call that draws none leaves the generator alone."""
        return int(torch.randint(2**63 - 1, (), device="cpu"))

    def seed_from(self, generator: torch.Generator) -> int:
        """The same for a generator of the user's own."""
        if generator not in self._seeds:
            self._seeds[generator] = int(torch.randint(2**63 - 1, (), generator=generator))
        return self._seeds[generator]

    def names(self) -> Iterator[tuple[str, Any]]:
        """Each leaf of the outline, with the name that a message gives it."""
        positional, keywords = self.outline.items
        for at, item in enumerate(positional.items):
            yield from _named(f"argument {at + 1}", item)
        for key, item in zip(keywords.keys, keywords.items, strict=True):
            yield from _named(f"argument {key!r}", item)

    def named_objects(self) -> dict[str, Any]:
        """Those that go through as themselves, such as a model."""
        return {k: x.value for k, x in self.names() if isinstance(x, nesting.Identity)}

    def _visit(self, item: Any, depth: int) -> Any:
        kind = type(item)
        if kind is int or kind is float or kind is np.float64:
            self.numbers.append(item)
            return _leaf("int" if kind is int else "float", len(self.numbers) - 1)
        if isinstance(item, torch.Tensor) or (kind is np.ndarray and item.dtype.kind in "biufc"):
            if id(item) not in self._positions:
                is_array = kind is np.ndarray
                leaf = _leaf("array" if is_array else "tensor", len(self.tensors))
                self._positions[id(item)] = leaf
                self.sources.append(item)
                self.tensors.append(_of_array(item) if is_array else _checked(item))
            return self._positions[id(item)]
        if kind is tuple or kind is dict or nesting.is_container(item) or kind in self._batches:
            outline = nesting.outlined(item, self._visit, depth)
            self.containers.append(item)
            return outline
        if kind is set:
            return nesting.plain(frozenset(item))
        return nesting.plain(item)


def _named(name: str, outline: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(outline, Container):
        yield name, outline
        return
    count = len(outline.items) - len(outline.attributes)
    steps = [f"[{x!r}]" for x in outline.keys or range(count)]
    steps += [f".{x}" for x in outline.attributes]
    for step, item in zip(steps, outline.items, strict=True):
        yield from _named(name + step, item)


def _is_state(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor:
        if isinstance(tensor, torch.nn.Parameter):
            return True
        if isinstance(tensor, Watched) and (cell := cells.find(tensor)) and cell.is_stale:
            return True
    # A backward pass would add to its gradient, or call its hooks.
    return tensor.requires_grad and tensor.is_leaf and cells.has_history(tensor)


def _of_array(array: np.ndarray) -> torch.Tensor:
    is_usable = (
        array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
    )
    return torch.from_numpy(array if is_usable else array.astype(array.dtype.newbyteorder("=")))


def _checked(tensor: torch.Tensor) -> torch.Tensor:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if (not is_plain or tensor.is_nested) and (problem := cells.unsupported(tensor)):
        raise UnimplementedError(f"An argument {problem}")
    return tensor
