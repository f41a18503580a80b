"""One call's arguments, taken apart."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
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


class Hidden(Enum):
    """How much of a text a trace is not given. A text is a string, or a list or tuple of them."""

    NOTHING = auto()
    STRINGS = auto()
    ALL = auto()


@dataclass
class Varying:
    """What has been seen to differ between a function's calls."""

    # The classes of arguments that are taken apart as dataclasses are.
    batches: set[type] = field(default_factory=set)
    # By each text's index among a call's.
    hidden: dict[int, Hidden] = field(default_factory=dict)
    _texts: Sequence[Any] = ()

    def note_texts(self, texts: Sequence[Any]) -> None:
        before, self._texts = self._texts, [x[:] for x in texts]
        for at, (earlier, text) in enumerate(zip(before, texts, strict=False)):
            if earlier != text:
                self.hidden.setdefault(at, Hidden.ALL)


class Arguments:
    """Calls with one `key` differ only in their tensors' sizes and values, and in their numbers.

    A tensor is fed, unless it is among `as_state`, a parameter, or has its value on the devices.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        extra: Sequence[Any] = (),
        as_state: Collection[int] = (),
        varying: Varying | None = None,
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[float] = []
        # Each after those inside it.
        self.containers: list[Any] = []
        # The caller's own tensors and arrays.
        self.sources: list[Any] = []
        self._positions: dict[int, Leaf] = {}
        self.texts: list[Any] = []
        # What a trace is not given, and the index in `texts` of each.
        self.hidden: list[Any] = []
        self._hidden_in: list[int] = []
        self._varying = varying or Varying()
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

    def draw_as(self, other: Arguments) -> None:
        """Have the same random numbers as another call had."""
        self._seeds = other._seeds
        if "seed" in vars(other):
            self.seed = other.seed

    def reveal(self, indexes: Collection[int]) -> None:
        """The function reads these of `hidden`, so later traces are given more of them."""
        for at in indexes:
            less = Hidden.NOTHING if type(self.hidden[at]) is str else Hidden.STRINGS
            self._varying.hidden[self._hidden_in[at]] = less

    def rebuilt(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Its positional and keyword arguments, with these in place of its tensors."""
        return nesting.built(self.outline, leaves(tensors, self.sources, self.numbers, self.hidden))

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
        # Nearer the root are the tuples that hold the arguments.
        if kind is str or (depth > 1 and kind in (list, tuple) and set(map(type, item)) == {str}):
            return self._text(item, depth)
        if kind in (tuple, dict) or nesting.is_container(item) or kind in self._varying.batches:
            outline = nesting.outlined(item, self._visit, depth)
            self.containers.append(item)
            return outline
        if kind is set:
            return nesting.plain(frozenset(item))
        return nesting.plain(item)

    def _text(self, text: Any, depth: int) -> Any:
        hidden = self._varying.hidden.get(len(self.texts), Hidden.NOTHING)
        self.texts.append(text)

        def visit(part: Any, _: int) -> Any:
            if hidden is Hidden.NOTHING:
                return nesting.plain(part)
            self.hidden.append(part)
            self._hidden_in.append(len(self.texts) - 1)
            return _leaf(type(part).__name__, len(self.hidden) - 1)

        if type(text) is str or hidden is Hidden.ALL:
            return visit(text, depth)
        self.containers.append(text)
        return nesting.outlined(text, visit, depth)


def leaves(tensors: Any, arrays: Any, numbers: Any, texts: Any) -> dict[str, Any]:
    """What fills the outline of a call's arguments."""
    kinds = dict.fromkeys(("int", "float"), numbers) | dict.fromkeys(
        ("str", "list", "tuple"), texts
    )
    return {"tensor": tensors, "array": arrays, **kinds}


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
