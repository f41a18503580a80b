"""What the executor needs from a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from dataflow.errors import ResourceExhaustedError, UnavailableError
from placement.fusion.kernel import Kernel

# A block of device memory. Only the backend that made it looks inside.
Memory: TypeAlias = Any

# Whether this process is there only for its device, and may end when the driver hangs.
owns_process = False


class DeviceLostError(UnavailableError):
    """The device has hung or been reset. What it held is gone, and its backend is useless."""


class DiskFullError(ResourceExhaustedError):
    """The driver has no room to compile in. Freeing the device's memory does not help."""


@dataclass(frozen=True)
class Call:
    """A kernel and the blocks that it works on. A block may be larger than its tensor."""

    kernel: Kernel
    inputs: tuple[Memory, ...]
    outputs: tuple[Memory, ...]
    scratch: Memory | None = None
    # The scratch still holds the filters as an earlier call packed them.
    is_packed: bool = False


class Resizable(NamedTuple):
    """Calls with symbolic sizes. None may be queued before the first `resize`."""

    launches: list[Callable[[], object]]
    # Gives the symbols these values, and may compile. It tells whether a call that `is_packed` has
    # changed its method, so that what is in its scratch is of no use.
    resize: Callable[[Sequence[int]], bool]


class Backend(Protocol):
    """One device, whose work seems to run in order.

    Running out of memory raises ResourceExhaustedError.
    """

    # Whether `wrap` may be used.
    uses_host_memory: bool

    def allocate(self, nbytes: int) -> Memory: ...

    def wrap(self, host: np.ndarray) -> Memory:
        """A block that is these bytes (uint8, aligned to 128), not a copy of them."""

    def release(self, memory: Memory) -> None: ...

    def write(self, memory: Memory, array: np.ndarray, offset: int = 0) -> None:
        """Copy a row-major array into a block, `offset` bytes in. The array is free on return."""

    def read(self, memory: Memory, into: np.ndarray, offset: int = 0) -> None:
        """Wait for the queue, then fill a row-major array from a block, `offset` bytes in."""

    def copy(self, source: Memory, destination: Memory, offset: int, nbytes: int) -> None:
        """Copy the first bytes of one block into another, `offset` bytes in, and wait."""

    def prepare(self, calls: Sequence[Call]) -> list[Callable[[], object]]:
        """Compile and bind once. Each function returned queues its call, and need not wait."""

    def prepare_resizable(self, calls: Sequence[Call]) -> Resizable:
        """The same for kernels with symbolic sizes. The caller sees that the blocks suffice."""

    def packs(self, kernel: Kernel, sizes: Sequence[int] = ()) -> bool:
        """Whether a convolution reads its filters only to copy them into its scratch."""

    def working_bytes(self, kernel: Kernel) -> int:
        """About how much of the host's memory a call takes as it runs, beside its blocks."""

    def finish(self) -> None:
        """Wait for the queue. Wrapped bytes are then up to date."""

    def keep_code(self) -> None:
        """Calls have run for the first time. Cache whatever the driver compiled only then."""

    def require_device(self) -> None:
        """Raise DeviceLostError if it is lost. Other threads call this to have a wait judged."""

    def source(self, kernel: Kernel, sizes: Sequence[int] = ()) -> str:
        """What the device runs for this kernel, for people to read."""


class Reading(NamedTuple):
    """A download in progress. Its array is full once `wait` has returned."""

    is_done: Callable[[], bool]
    wait: Callable[[], object]


@runtime_checkable
class OverlappingBackend(Backend, Protocol):
    """One with memory of its own, whose copies run beside its kernels."""

    def start_read(self, memory: Memory, into: np.ndarray) -> Reading:
        """Begin to fill an array with what the work queued so far leaves in a block."""

    def start_write(self, memory: Memory, array: np.ndarray) -> None:
        """As `write`, but the array may not change until `finish`."""

    def pin(self, *hosts: np.ndarray) -> Callable[[], None]:
        """Spare copies of these bytes their staging, if it can. The function ends that."""

    def flush(self) -> None:
        """Have the device begin all that is queued."""
