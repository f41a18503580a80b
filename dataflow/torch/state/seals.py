"""Weights under `torch.compile`, which cannot be watched, since Dynamo guards a tensor's class.

Their cells are *sealed* instead: the storage is made copy-on-write, with no other owner. A write by
any route, `.data` included, then copies nothing, but clears a flag that is cheap to read.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from operator import call

import torch

from dataflow.torch import internals
from dataflow.torch.state import cells
from dataflow.torch.state.cells import Cell


def keep_classes(tensors: Sequence[torch.Tensor], keeper: object) -> None:
    """For as long as `keeper` lives, these are sealed and not watched."""
    with internals.plain_tensors():
        held = [(x, cells.cell_of(x)) for x in tensors if not cells.unsupported(x)]
        cells.fetch(cell for _, cell in held)
        for _, cell in held:
            cell.open()
        cells.search([cell for _, cell in held if cell.may_be_borrowed])
        for tensor, cell in held:
            # Memory that is mapped from a checkpoint's file cannot be made copy-on-write.
            storage = tensor.untyped_storage()
            if not (storage.resizable() or storage.is_shared() or cell.is_shared()):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.detach().clone()
            cells.cell_of(tensor).keepers.add(keeper)


class Seals:
    """Those among some cells, to be checked all at once before a call."""

    def __init__(self, among: Iterable[Cell] = ()) -> None:
        self._cells = [cell for cell in among if cell.is_sealed]
        tensors = [tensor for cell in self._cells for tensor in cell.tensors]
        self._tensors = list(map(weakref.ref, tensors))
        self._addresses = list(map(internals.data_address, tensors))

    def check(self) -> None:
        """Opens each cell whose memory has been written, or has been taken from its tensor."""
        if not self._cells:
            return
        tensors = [x for x in map(call, self._tensors) if x is not None]
        if list(map(internals.data_address, tensors)) != self._addresses:
            for cell in self._cells:
                cell.unseal()
        elif not all(map(internals.is_copy_on_write, tensors)):
            for cell in self._cells:
                cell.check_seal()
