"""Tells a GPU that has hung, or been reset, from one that is only full or slow.

Drivers report a reset as OUT_OF_RESOURCES, among other codes, and some never report a hang. So:

    after any error     a trivial kernel must still run, in time, on memory that kept its value
    during a wait       the wait must end within far more time than its kernels could need
"""

from __future__ import annotations

import faulthandler
import hashlib
from time import monotonic

import numpy as np
import pyopencl as cl

from placement.fusion.kernel import Kernel
from workers.backends import base
from workers.backends.compiler import Compiler
from workers.codegen.source import Definition
from workers.support.liveness import patience
from workers.support.threads import in_thread

_BODY = "(global uint *count) { count[0] += 1; }\n"
_NAME = f"health_{hashlib.sha256(_BODY.encode()).hexdigest()[:16]}"
_COUNTER = Definition(_NAME, f"kernel void {_NAME}{_BODY}", (), (0,))
# Unlike whatever a reset would leave in memory.
_FIRST_COUNT = 0x5EED_1234

# These need no trial, since a full GPU never gives them.
_RESETS = (
    cl.status_code.DEVICE_NOT_AVAILABLE,
    cl.status_code.INVALID_CONTEXT,
    cl.status_code.INVALID_COMMAND_QUEUE,  # NVIDIA, after its watchdog or a fault in a kernel
    -9999,  # NVIDIA, after an illegal access
    -1121,  # CL_CONTEXT_TERMINATED_KHR
)
# When the trivial kernel gives these, they prove nothing.
_SHORTAGES = (cl.status_code.OUT_OF_HOST_MEMORY, cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE)
# A wait may last this many patiences, and as long again as its kernels would take at this rate,
# which is a tenth of what an integrated GPU of ten years ago reaches.
_STALL_PATIENCES = 10
_SLOWEST_FLOPS = 1e9
# The most that one check adds to a wait's length, so that time spent suspended does not count.
_CHECK_SECONDS = 2.0

# Any call into a driver that has lost its device may hang, even one that frees something.
_never_freed: dict[int, object] = {}


class Health:
    """As a context, it marks a wait for the GPU."""

    def __init__(self, compiler: Compiler, queue: cl.CommandQueue, may_stall: bool) -> None:
        """All that a trial needs is made and used now, since a full GPU may have no room later."""
        # What happened, once the GPU has been given up.
        self.fault: str | None = None
        # The kernels that may not have ended.
        self.queued: list[Kernel] = []
        self._queue, self._may_stall = queue, may_stall
        self._count, self._trials = _FIRST_COUNT, 0
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        first = np.array([self._count], np.uint32)
        self._memory = cl.Buffer(compiler.context, flags, hostbuf=first)
        self._function = cl.Kernel(compiler.programs([_COUNTER])[_NAME], _NAME)
        self._function.set_arg(0, self._memory)
        self._wait: _Wait | None = None
        self._increments()

    def __enter__(self) -> None:
        self._wait = _Wait()

    def __exit__(self, *_: object) -> None:
        self._wait = None

    def examine(self, error: cl.Error) -> None:
        """Decide whether an error has cost the GPU."""
        if self.fault:
            return
        if error.code in _RESETS:
            self.fault = f"its driver says that {error}"
        elif failure := self._trial():
            self.fault = f"its driver says that {error}, and then a trivial kernel {failure}"

    def check_wait(self) -> None:
        """Decide whether the wait in progress, which is another thread's, will ever end."""
        if (wait := self._wait) is None or not self._may_stall or self.fault:
            return
        now = monotonic()
        wait.seconds += min(now - wait.seen_at, _CHECK_SECONDS)
        wait.seen_at = now
        spare = wait.seconds - _STALL_PATIENCES * patience()
        if spare > 0 and spare > self._backlog_seconds():
            self.fault = (
                f"its work has not ended in {wait.seconds:.0f} s; if it is only slow, raise "
                "DATAFLOW_PATIENCE"
            )

    def _backlog_seconds(self) -> float:
        return sum(map(_flops, list(self.queued))) / _SLOWEST_FLOPS

    def _trial(self) -> str | None:
        """What went wrong with the trivial kernel. A lack of memory proves nothing."""
        # Unless the error ended a wait, the kernel may be queued behind others.
        seconds = max(patience(), 1.0) + (0 if self._wait else self._backlog_seconds())
        if base.owns_process:
            # pyopencl holds Python's lock in some calls, and then only this timer can act.
            faulthandler.dump_traceback_later(2 * seconds, exit=True, file=2)
        try:
            is_right = in_thread(self._increments).result(seconds)
        except TimeoutError:
            return f"did not end in {seconds:.0f} s"
        except cl.Error as error:
            return None if error.code in _SHORTAGES else "failed"
        except (MemoryError, RuntimeError):
            return None
        finally:
            if base.owns_process:
                faulthandler.cancel_dump_traceback_later()
        return None if is_right else "found the GPU's memory wiped"

    def _increments(self) -> bool:
        self._trials += 1
        cl.enqueue_nd_range_kernel(self._queue, self._function, (1,), (1,)).wait()
        mapped, _ = cl.enqueue_map_buffer(
            self._queue, self._memory, cl.map_flags.READ, 0, (1,), np.dtype(np.uint32)
        )
        count = int(mapped[0])
        mapped.base.release(self._queue).wait()
        # The kernel of a trial that was cut short may have run, or not.
        earlier, self._count = self._count, count
        return earlier < count <= _FIRST_COUNT + self._trials


class _Wait:
    def __init__(self) -> None:
        self.seen_at, self.seconds = monotonic(), 0.0


def abandon(handle: object) -> None:
    _never_freed[id(handle)] = handle


def _flops(kernel: Kernel) -> float:
    return sum(
        step.primitive.flops(step.type, *map(kernel.type_of, step.operands)) + step.type.size
        for step in kernel.body
    )
