"""Tensors that a function makes anew in each call and leaves on the devices, such as gradients.

Making hundreds of tensors would cost more than a small step. So a call gives out the last call's
tensor again, unless something else still refers to it. That one then keeps its value, on the host.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dataflow.torch import internals
from dataflow.torch.state import cells
from dataflow.torch.state.cells import Cell, Geometry
from dataflow.torch.state.store import Store

TENSOR = attrgetter("tensor")


class Reusable:
    def __init__(self, name: str, geometry: Geometry) -> None:
        self.name, self.geometry = name, geometry
        self.tensor: torch.Tensor | None = None
        self.cell: Cell | None = None
        self._stamp = -1

    def is_free(self, owner: torch.Tensor | None) -> bool:
        """Whether nothing has used it, and nothing refers to it but its owner's `.grad`."""
        if self.cell is None or self.cell.stamp != self._stamp:
            return False
        is_owned = owner is not None and owner.grad is self.tensor
        return references([self]) == _own_references()[is_owned]

    def renew(self, store: Store, written: Collection[Cell]) -> Cell:
        """The new tensor takes over the Variable, unless the run writes the old one too."""
        old = self.cell
        variable = None if old is None or old in written else old.variable
        self.tensor = cells.blank(self.geometry)
        self.cell = cells.cell_of(self.tensor)
        store.assign(self.cell, self.name, variable, old)
        self._stamp = self.cell.stamp
        return self.cell


def references(reusables: Sequence[Reusable]) -> tuple[list[int], list[int]]:
    """How many there are to each one's tensor, from Python and from C++."""
    from_python = list(map(sys.getrefcount, map(TENSOR, reusables)))
    return from_python, list(map(internals.references_to, map(TENSOR, reusables)))


@cache
def _own_references() -> tuple[Any, Any]:
    """Without an owner, and with one. How PyTorch counts the second depends on its version."""
    probe, owner = Reusable("", Geometry(torch.float32, (), ())), torch.zeros((), device="cpu")
    probe.tensor = torch.zeros((), device="cpu")
    alone = references([probe])
    owner.grad = probe.tensor
    return alone, references([probe])


# Every function that sets a tensor's gradient uses one Variable for it.
_GRADIENTS = WeakIdKeyDictionary()


def reusable(name: str, geometry: Geometry, owner: Any) -> Reusable:
    if owner is None:
        return Reusable(name, geometry)
    known = _GRADIENTS.get(owner)
    if known is None or known.geometry[:2] != geometry[:2]:
        known = _GRADIENTS[owner] = Reusable(name, geometry)
    return known
