"""The memory of a state tensor, which is a storage on the host and a Variable on the devices.

A cell is in one of two states:

    watched   Every tensor on the storage is known, and reports its next use.
              The host's bytes may be stale, and a call has nothing to check.
    open      Its tensors are ordinary, and the host's bytes are current. The next call compares
              their digest, so it sees a write by any route.

Any use from Python opens it, and the next call watches it again. A cell stays open while it has an
alias that cannot be watched, such as a NumPy array, and is then copied back after each call.
A weight of `torch.compile`'s is sealed (`seals.py`), which counts as watched, but is never stale.

A stale cell's value is on the devices or else, after a restore or between Sessions, in a temporary
file. So it need not pass through the script's memory.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.utils.dlpack
import xxhash

from dataflow.errors import UnimplementedError
from dataflow.support import file_arrays, system
from dataflow.support.file_arrays import Array
from dataflow.torch import internals
from dataflow.torch.state import aliases, watched
from dataflow.torch.state.watched import address_of
from dataflow.torch.types import dtype_of

if TYPE_CHECKING:
    from dataflow.core.variables import Variable
    from dataflow.torch.state.store import Store

# Calls, traces and copies take turns.
LOCK = threading.RLock()
_STAMPS = itertools.count(1)
_LARGE = 2**18
# Nothing else refers to its storage.
_UNHELD = torch.empty(0, device="cpu")
_CELLS: dict[int, Cell] = watched.LISTENERS  # type: ignore[assignment]


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Geometry:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill one stretch of memory, in some order."""
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True


class Cell:
    # The latest of any cell. While it stays the same, a call need not look at its own cells.
    latest_stamp = 0

    def __init__(self, tensor: torch.Tensor) -> None:
        storage, geometry = tensor.untyped_storage(), Geometry.of(tensor)
        self._address, self.nbytes = internals.storage_address(storage), storage.nbytes()
        self._storage = weakref.ref(storage, self._die)
        self._tensors: dict[int, weakref.ref[torch.Tensor]] = {}
        count = self.nbytes // tensor.itemsize
        is_whole = geometry.is_dense and tensor.numel() == count
        # The Variable has this shape, and each tensor on the storage is a view of it.
        self.layout = geometry if is_whole else Geometry(tensor.dtype, (count,), (1,))
        self.store: Store | None = None
        self.variable: Variable | None = None
        self.is_watched = self.is_stale = self.is_uploaded = False
        # Its value is zeros that nobody has written out.
        self.is_blank = False
        # Its value, if neither its storage nor its Variable has that.
        self.stored: Array | None = None
        # Of the bytes that the Variable holds, while the cell is open.
        self._digest: bytes | None = None
        # It changes whenever a call must look at the cell again.
        self.stamp = 0
        # Memory that PyTorch did not allocate may belong to an array, until a search says not.
        self.may_be_borrowed = not storage.resizable()
        self.calls_left_open = 0
        self._was_fetched = False
        # While any of these lives, its tensors keep their classes.
        self.keepers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_sealed = False

    @property
    def storage(self) -> torch.UntypedStorage | None:
        return self._storage()

    @property
    def is_resizable(self) -> bool:
        return (storage := self.storage) is not None and storage.resizable()

    @property
    def tensors(self) -> list[torch.Tensor]:
        """Those that are known to be on its storage."""
        alive = (x for known in list(self._tensors.values()) if (x := known()) is not None)
        return [x for x in alive if address_of(x) == self._address]

    def add(self, tensor: torch.Tensor) -> None:
        def forget(_: object, key: int = id(tensor)) -> None:
            self._tensors.pop(key, None)
            self._restamp()

        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = weakref.ref(tensor, forget)
            if self.is_watched and not self.is_sealed:
                watched.watch(tensor)
            if (base := internals.base_of(tensor)) is not None:
                self.add(base)

    def array(self) -> np.ndarray:
        """The host's bytes in the Variable's shape. It does not keep them alive."""
        dtype, shape, strides, _ = self.layout
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype_of(dtype).dtype, self._bytes(), strides=steps)

    def is_all_of(self, tensor: torch.Tensor) -> bool:
        return Geometry.of(tensor) == self.layout

    def has_unknown_aliases(self) -> bool:
        return internals.tensors_on(self.storage) > len(self.tensors)

    def is_shared(self) -> bool:
        """Whether anything but one tensor may be on its memory."""
        return self.may_be_borrowed or internals.tensors_on(self.storage) > 1

    def watch(self) -> bool:
        """False if something could use its memory unseen."""
        if self.may_be_borrowed or self.has_unknown_aliases() or self._is_storage_held():
            return False
        if self.keepers:
            self.note_bytes()
            self.is_watched = self.is_sealed = any(map(internals.make_copy_on_write, self.tensors))
            return self.is_sealed
        for tensor in self.tensors:
            watched.watch(tensor)
        self.is_watched = True
        return True

    def check_seal(self) -> None:
        if self.is_sealed and not any(map(internals.is_copy_on_write, self.tensors)):
            self.unseal()

    def unseal(self) -> None:
        """Its digest is still that of the Variable's value."""
        if self.is_sealed:
            self.is_watched = self.is_sealed = False
            self._restamp()

    def differs(self) -> bool:
        """Whether the host has a value that the Variable lacks."""
        if self.is_watched or self.is_stale:
            return False
        return self._digest is None or self._digest != self._digested()

    def note_bytes(self) -> None:
        """The host and the Variable agree."""
        self._digest = self._digested()

    def discard_bytes(self) -> None:
        """Give stale pages back to the system, unless Python is in the habit of fetching them."""
        if self.is_watched and self.is_stale and not self._was_fetched and self.nbytes > _LARGE:
            system.discard_pages(ctypes.addressof(self._bytes()), self.nbytes)

    def put(self, value: Array) -> None:
        """Give a stale cell another value. The next call sends it to the devices."""
        self._restamp()
        self.stored, self.is_blank, self.is_uploaded = value, False, False

    def move(self, store: Store | None, variable: Variable | None) -> None:
        self.store, self.variable, self._digest = store, variable, None
        self.is_uploaded = False
        self._restamp()

    def used(self, tensor: torch.Tensor, overwriting: bool) -> None:
        with LOCK, internals.plain_tensors():
            if self.is_watched and not self.is_sealed:
                # `torch.tensor(x)` copies an alias of its own, for which no search is needed.
                self.add(tensor)
            self.open(overwriting and self.is_all_of(tensor))
            if tensor.dtype is self.layout.dtype or isinstance(tensor, watched.Watched):
                watched.release(tensor)

    def open(self, overwriting: bool = False) -> None:
        """Call it under `plain_tensors`."""
        self.unseal()
        if overwriting:
            self.is_stale, self.is_blank, self.stored = False, False, None
        fetch([self])
        if not self.is_watched:
            return
        self._digest = None
        if self.is_uploaded and not overwriting:
            self.note_bytes()
        if self.has_unknown_aliases():
            # One that was made unseen, as by `other.data = tensor`, has the watched one's flag.
            search([self])
        self.is_watched = False
        self._restamp()
        for tensor in self.tensors:
            watched.release(tensor)

    def _restamp(self) -> None:
        self.stamp = Cell.latest_stamp = next(_STAMPS)

    def _is_storage_held(self) -> bool:
        """By another process, or by a script that keeps `tensor.untyped_storage()`."""
        own, other = self.storage, _UNHELD.untyped_storage()
        assert own is not None
        return own.is_shared() or sys.getrefcount(own) > sys.getrefcount(other)

    def _digested(self) -> bytes:
        """It covers their address, since the Session may refer to the bytes that it was given."""
        memory = self._bytes()
        return xxhash.xxh3_128_digest(memory, ctypes.addressof(memory))

    def _bytes(self) -> Any:
        storage = self.storage
        assert storage is not None
        return (ctypes.c_char * self.nbytes).from_address(storage.data_ptr())

    def _die(self, _: object) -> None:
        """The garbage collector may call this anywhere, so it takes no lock."""
        if _CELLS.get(self._address) is self:
            del _CELLS[self._address]
        self._restamp()
        self.is_stale = self.is_watched = self.is_sealed = False
        self.stored = None
        if (store := self.store) is not None:
            store.orphans.append(self)
            self.store = None


def find(tensor: torch.Tensor) -> Cell | None:
    return _CELLS.get(address_of(tensor))


def cell_of(tensor: torch.Tensor) -> Cell:
    """Call it under `plain_tensors`."""
    cell = find(tensor)
    if cell is None or cell.nbytes != tensor.untyped_storage().nbytes():
        if cell is not None:
            cell._die(None)
        cell = _CELLS[address_of(tensor)] = Cell(tensor)
    cell.add(tensor)
    return cell


def blank(geometry: Geometry) -> torch.Tensor:
    """A tensor of zeros, which takes up no memory on the host until Python uses it."""
    with internals.plain_tensors(), torch.inference_mode(False):
        dtype, shape, strides, _ = geometry
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        cell = cell_of(tensor)
        cell.is_blank = cell.is_stale = cell.watch()
        return tensor


def fetch(cells: Iterable[Cell]) -> None:
    """Make the host's bytes current."""
    batches: dict[Store | None, list[Cell]] = {}
    for cell in cells:
        if cell.is_stale:
            is_here = cell.is_blank or cell.stored is not None
            batches.setdefault(None if is_here else cell.store, []).append(cell)
    for store, batch in batches.items():
        storages = [cell.storage for cell in batch]
        if store is None:
            for cell in batch:
                if cell.stored is None:
                    cell.array().fill(0)
                else:
                    file_arrays.copy(cell.stored, cell.array())
        else:
            store.read({cell: cell.array() for cell in batch})
        for cell in batch:
            cell.is_stale, cell.is_blank, cell.stored = False, False, None
            cell._was_fetched = True
        del storages


def fetch_open(written: list[Cell]) -> None:
    """Nothing would see Python use these. If they are lost, the host's older values count."""
    try:
        fetch(written)
    finally:
        for cell in written:
            cell._digest = None
            if not cell.is_stale:
                cell.note_bytes()
            cell.is_stale = False


def search(suspects: Sequence[Cell]) -> None:
    """Tell each open cell of the tensors on its storage, and of whether an array is there too."""
    # Making an array of a storage, or a storage of an array, fixes its size.
    lent = {x for x in suspects if x.may_be_borrowed or not x.is_resizable}
    if unknown := {x._address: x for x in suspects if x.has_unknown_aliases()}:
        for tensor in aliases.tensors_on(unknown):
            cell = unknown[address_of(tensor)]
            # DLPack holds the tensor itself.
            if id(tensor) not in cell._tensors and internals.references_to(tensor) > 1:
                lent.add(cell)
            cell.add(tensor)
    if lent:
        overlaps = aliases.arrays()
        for cell in lent:
            cell.may_be_borrowed = overlaps(cell.array())


def unsupported(tensor: torch.Tensor) -> str | None:
    """Why no device can be given this tensor, as the end of a sentence."""
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialised. Call a lazy module once outside the function first."
    if not tensor.is_cpu:
        return f"is on {tensor.device}. Leave tensors on the CPU: `devices` says where to run."
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is sparse, nested or quantised. Make it dense."
    if not internals.has_memory(tensor):
        return f"is a {type(tensor).__name__}, which has no memory of its own. Use a plain tensor."
    try:
        dtype_of(tensor.dtype)
    except UnimplementedError as error:
        return f"has a type that cannot be used. {error}"
    return None


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """Unlike `numpy()`, it leaves the tensor resizable."""
    if type(tensor) is not torch.Tensor or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return array_of(tensor.detach().view(torch.int16)).view(dtype_of(tensor.dtype).dtype)
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether it is all of its storage, in order."""
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def has_history(leaf: torch.Tensor) -> bool:
    return leaf.grad is not None or internals.has_hooks(leaf)
