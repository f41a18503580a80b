"""One OpenCL device, with one in-order queue."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyopencl as cl

from dataflow import dtypes
from dataflow.errors import (
    BadValueError,
    DataflowError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)
from dataflow.support import switches, system
from placement.fusion.kernel import Kernel
from workers.backends import features, pyopencl_internals, vendors
from workers.backends.base import Call, DeviceLostError, Resizable
from workers.backends.compiler import Compiler
from workers.backends.custom import bind_custom, custom_in
from workers.backends.health import Health, abandon
from workers.backends.resizing import Bound, ResizableLaunches, is_due
from workers.codegen.functions import Functions, Stages
from workers.codegen.generate import generate
from workers.codegen.source import Definition, Stage, SymbolicScalar, Target, program_source
from workers.support.headroom import require_headroom

_DRIVERS = {"portable computing language": "pocl", "intel": "intel", "oclgrind": "oclgrind"}
_ERRORS: dict[int, type[DataflowError]] = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE: ResourceExhaustedError,
    cl.status_code.OUT_OF_RESOURCES: ResourceExhaustedError,
    cl.status_code.OUT_OF_HOST_MEMORY: ResourceExhaustedError,
    # Queued work has failed, and yet the device works.
    cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST: ResourceExhaustedError,
    cl.status_code.INVALID_BUFFER_SIZE: ResourceExhaustedError,
    cl.status_code.DEVICE_NOT_AVAILABLE: UnavailableError,
    cl.status_code.COMPILER_NOT_AVAILABLE: UnavailableError,
}
# Backends on one device in one process share a context, and so what has been built.
_shared_compiler = lru_cache(16)(Compiler)
pyopencl_internals.share_invokers()
# CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL, which pyopencl has no name for.
_IN_CALLER = 1 << 31
_HUGE_PAGE_BYTES = 2 << 20
# Gives the target with whatever rates these kernels call for.
Tuner = Callable[[Target, Sequence[Kernel], Sequence[Stages]], Target]


def target_of(device: cl.Device, schedule: str | None = None) -> Target:
    is_cpu = bool(device.type & cl.device_type.CPU)
    schedule = schedule or os.environ.get("DATAFLOW_SCHEDULE") or ("cpu" if is_cpu else "gpu")
    if schedule not in ("cpu", "gpu"):
        raise BadValueError(f"The schedule is 'cpu' or 'gpu', not {schedule!r}.")
    # Intel and PoCL have drivers for GPUs too, which share only the name.
    platform = device.platform.name.lower() if is_cpu else ""
    target = Target(
        schedule="cpu" if schedule == "cpu" else "gpu",
        vector_width=min(max(device.native_vector_width_float, 1), 16),
        compute_units=vendors.multiprocessors(device),
        max_work_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_memory=device.local_mem_size,
        float64="cl_khr_fp64" in device.extensions.split(),
        driver=next((short for name, short in _DRIVERS.items() if name in platform), ""),
        vendor=vendors.vendor_of(device),
        has_fma=is_cpu or bool(device.single_fp_config & cl.device_fp_config.FMA),
    )
    return replace(target, features=tuple(features.offered(device, target)))


def can_run_in_caller(device: cl.Device) -> bool:
    """On one core, handing a kernel to another thread only delays it."""
    offered = "cl_intel_exec_by_local_thread" in device.extensions.split()
    return offered and device.max_compute_units == 1 and switches.enabled("direct_launches")


class OpenCLBackend:
    def __init__(
        self,
        device: cl.Device,
        *,
        schedule: str | None = None,
        own_memory: bool = False,
        target: Target | None = None,
    ) -> None:
        """`own_memory` makes a CPU behave as a GPU does; `target` overrides what it reports."""
        self.device = device
        self.target = target or target_of(device, schedule)
        self.uses_host_memory = bool(device.type & cl.device_type.CPU) and not own_memory
        self._health: Health | None = None
        # Whoever opens the device for a Session sets it. Until then features are taken on trust.
        self.check_feature: features.Check = lambda _: ""
        self.tune: Tuner = lambda target, kernels, stages: target
        with self._translated("start"):
            self.compiler = _shared_compiler(device, replace(self.target, rates=(), features=()))
            self.context = self.compiler.context
            direct = self.uses_host_memory and can_run_in_caller(device)
            flags = _IN_CALLER if direct else 0
            self.queue = cl.CommandQueue(self.context, properties=flags)  # type: ignore[arg-type]
            # For work that the host waits for, and that need wait for no other.
            self._idle_queue = (
                self.queue if self.uses_host_memory else cl.CommandQueue(self.context)
            )
            if not self.uses_host_memory:
                # A simulator may take any time.
                may_stall = self.target.driver != "oclgrind"
                self._health = Health(self.compiler, self.queue, may_stall)
        self._functions = Functions(self.target, self._generate)
        # The queue is in order, so all its kernels have ended once this one has.
        self._last_launch: cl.Event | None = None

    def allocate(self, nbytes: int) -> cl.Buffer:
        require_headroom(nbytes if self.device.type & cl.device_type.CPU else 0)
        # PoCL would otherwise take the memory at its first use, and abort if there were none.
        is_pocl = self.target.driver == "pocl"
        flags = cl.mem_flags.ALLOC_HOST_PTR if is_pocl else cl.mem_flags.READ_WRITE
        with self._translated(f"allocate {nbytes:,} bytes"):
            memory = cl.Buffer(self.context, flags, max(nbytes, 1))
            if not self.uses_host_memory:
                # A GPU finds room only at first use, which may come after a run has committed.
                cl.enqueue_copy(self._idle_queue, memory, np.zeros(1, np.uint8))
            elif nbytes >= _HUGE_PAGE_BYTES and switches.enabled("huge_pages"):
                mapped: Any = cl.enqueue_map_buffer(
                    self.queue, memory, cl.map_flags.READ, 0, (nbytes,), np.dtype(np.uint8)
                )
                with mapped[0].base:
                    system.prefer_huge_pages(mapped[0].ctypes.data, nbytes)
            return memory

    def wrap(self, host: np.ndarray) -> cl.Buffer:
        if not host.nbytes:
            return self.allocate(0)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        with self._translated(f"use {host.nbytes:,} bytes of the host's memory"):
            return cl.Buffer(self.context, flags, hostbuf=host)

    def release(self, memory: cl.Buffer) -> None:
        if self._health and self._health.fault:
            abandon(memory)
            return
        with self._translated("free memory"):
            memory.release()

    def write(self, memory: cl.Buffer, array: np.ndarray, offset: int = 0) -> None:
        try:
            if array.nbytes:
                cl.enqueue_copy(self.queue, memory, array, dst_offset=offset)
        except cl.Error as error:
            raise self._error(f"take {array.nbytes:,} bytes", error) from None

    def read(self, memory: cl.Buffer, into: np.ndarray, offset: int = 0) -> None:
        try:
            if into.nbytes:
                cl.enqueue_copy(self.queue, into, memory, src_offset=offset)
        except cl.Error as error:
            raise self._error(f"give back {into.nbytes:,} bytes", error) from None

    def copy(self, source: cl.Buffer, destination: cl.Buffer, offset: int, nbytes: int) -> None:
        # Other queues may have work on either block.
        self.finish()
        with self._translated(f"copy {nbytes:,} bytes"):
            self._last_launch = cl.enqueue_copy(
                self.queue, destination, source, dst_offset=offset, byte_count=nbytes
            )
        self.finish()

    def prepare(self, calls: Sequence[Call]) -> list[Callable[[], object]]:
        require_headroom()
        generated = iter(self._prepare_generated([c for c in calls if not custom_in(c.kernel)]))
        with self._translated("compile its kernels"):
            return [
                partial(self._launch, [bind_custom(call, self.device, self.compiler.alone)], call)
                if custom_in(call.kernel)
                else next(generated)
                for call in calls
            ]

    def prepare_resizable(self, calls: Sequence[Call]) -> Resizable:
        require_headroom()
        launches = ResizableLaunches(calls, lambda *x: self._functions.variants(*x), self._bind_all)
        queued = zip(launches.queued, calls, strict=True)
        return Resizable([partial(self._launch, *pair) for pair in queued], launches.resize)

    def _prepare_generated(self, calls: Sequence[Call]) -> list[Callable[[], object]]:
        bound = self._bind_all(calls, self._functions.for_plan([call.kernel for call in calls]))
        if bound is None:
            return self._prepare_generated(calls)
        return [partial(self._launch, *pair) for pair in zip(bound, calls, strict=True)]

    def _bind_all(
        self, calls: Sequence[Call], stages: Sequence[Stages]
    ) -> list[list[Bound]] | None:
        """None if the device refuses their features or work-groups, or has just been tuned.

        Later stages will suit it.
        """
        used = (name for pairs in stages for stage, _ in pairs for name in stage.features)
        sound = features.without_faulty(self.target, used, self.check_feature, self.device.name)
        if sound == self.target:
            sound = self.tune(sound, [call.kernel for call in calls], stages)
        if sound != self.target:
            self._retarget(sound)
            return None
        definitions = [definition for pairs in stages for _, definition in pairs]
        if switches.debugging("source"):
            print(program_source(definitions, self.target), file=sys.stderr)
        with self._translated("compile its kernels"):
            programs = self.compiler.programs(definitions)
            bound = [
                [_bind(call, *pair, programs) for pair in pairs if is_due(call, pair[0])]
                for call, pairs in zip(calls, stages, strict=True)
            ]
            refused = [size for each in bound for x in each if (size := self._refused_group(x))]
        if refused:
            self._retarget(replace(self.target, max_work_group_size=max(refused) // 2))
        return None if refused else bound

    def _retarget(self, target: Target) -> None:
        self.target, self._functions = target, Functions(target, self._generate)

    def _refused_group(self, bound: Bound) -> int:
        """The size of its work-groups if they are too large, or else 0.

        A function that takes many registers may be allowed smaller ones than the device is.
        """
        function, _, local_size = bound
        if (size := math.prod(local_size)) == 1:
            return 0
        most = function.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device)
        return size if size > most else 0

    def packs(self, kernel: Kernel, sizes: Sequence[int] = ()) -> bool:
        return any(stage.packs for stage, _ in self._functions.of(kernel, sizes))

    def working_bytes(self, kernel: Kernel) -> int:
        return 0

    def finish(self) -> None:
        if self._health:
            self._refuse_if_lost()
        try:
            self.queue.finish()
            # On Mesa's rusticl 22.3, clFinish returns at once if the queue has just been flushed.
            if self._last_launch is not None:
                self._last_launch.wait()
        except cl.Error as error:
            raise self._error("run its kernels", error) from None
        finally:
            self._last_launch = None

    def keep_code(self) -> None:
        self.compiler.keep_code()

    def require_device(self) -> None:
        if self._health:
            self._health.check_wait()
            self._refuse_if_lost()

    def source(self, kernel: Kernel, sizes: Sequence[int] = ()) -> str:
        if custom := custom_in(kernel):
            return custom.source
        return program_source([x for _, x in self._functions.of(kernel, sizes)], self.target)

    def _generate(self, kernel: Kernel, target: Target) -> tuple[Stage, ...]:
        types = (*kernel.inputs, *(step.type for step in kernel.body))
        if not self.target.float64 and any(type.dtype is dtypes.float64 for type in types):
            raise UnimplementedError(f"{self.device.name} has no float64. Use float32 there.")
        return generate(kernel, target)

    def _launch(self, stages: list[Bound], call: Call) -> None:
        """`call` is held because a bound argument does not keep its buffer alive."""
        try:
            for function, global_size, local_size in stages:
                self._last_launch = cl.enqueue_nd_range_kernel(
                    self.queue, function, global_size, local_size
                )
        except cl.Error as error:
            raise self._error("run a kernel", error) from None

    @contextmanager
    def _translated(self, action: str) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            raise self._error(action, error) from None

    def _refuse_if_lost(self) -> None:
        if self._health and (fault := self._health.fault):
            abandon(self)
            # The next backend of this process needs a context that works.
            _shared_compiler.cache_clear()
            raise DeviceLostError(f"{self.device.name} has hung or been reset: {fault}") from None

    def _error(self, action: str, error: cl.Error) -> DataflowError:
        if self._health:
            self._health.examine(error)
            self._refuse_if_lost()
        kind = _ERRORS.get(error.code, DataflowError)
        return kind(f"The OpenCL device {self.device.name} could not {action}: {error}")


def _bind(
    call: Call, stage: Stage, definition: Definition, programs: dict[str, cl.Program]
) -> Bound:
    function = cl.Kernel(programs[definition.name], definition.name)
    memories = (*call.inputs, *call.outputs, call.scratch)
    buffers = [memories[position] for position in definition.buffers]
    if any(buffer is None for buffer in buffers):
        raise ValueError(f"{definition.name} needs scratch memory, and was given none.")
    for number, buffer in enumerate(buffers):
        function.set_arg(number, buffer)
    set_scalar = pyopencl_internals.scalar_setter(function)
    for number, argument in enumerate(stage.arguments, len(buffers)):
        if not isinstance(argument.value, SymbolicScalar):
            set_scalar(number, argument.value)
    return function, stage.global_size, stage.local_size or (1,) * len(stage.global_size)
