"""Gives each function a built program: from memory, from disk, or by compiling it with others."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress

import cachetools
import pyopencl as cl

from dataflow.support import switches
from workers.backends import pocl_cache, pocl_threads
from workers.codegen.source import Definition, Target, program_source
from workers.support.disk_cache import DiskCache, Entry, cache_folder, fingerprint

_REMEMBERED_FUNCTIONS = 4096
_REMEMBERED_SOURCES = 256
# A build has a fixed cost, but like devices share their work a program at a time.
_FUNCTIONS_A_PROGRAM = 24
_MOST_BINARY_BYTES = 256 << 20
# A source is worth keeping only while PoCL has its machine code, which is eight times as large.
_MOST_SOURCE_BYTES = 16 << 20
# Compilers, and Python's warning filters, are not safe to use from several threads.
_ONE_BUILD_AT_A_TIME = threading.Lock()


class Compiler:
    def __init__(self, device: cl.Device, target: Target) -> None:
        self.context = cl.Context([device])
        self._queue = cl.CommandQueue(self.context)
        self.compiled = 0  # functions that no cache held
        self._device, self._target = device, target
        self._options = ["-cl-std=CL1.2", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        # Asking PoCL for a binary compiles every function a second time. It has its own cache,
        # keyed by the whole source, so there it is the source that must be found again.
        self._keeps_source = target.driver == "pocl"
        is_pocl = "portable computing language" in device.platform.name.lower()
        self._pocl = pocl_cache.of_this_process() if is_pocl else None
        self._loaded = cachetools.LRUCache[str, cl.Program](_REMEMBERED_FUNCTIONS)
        self._alone = cachetools.LRUCache[str, cl.Program](_REMEMBERED_SOURCES)
        identity = (
            device.platform.version,
            device.name,
            device.driver_version,
            device.native_vector_width_float,
            self._options,
            program_source([], target),
        )
        self._identity = fingerprint(identity)

    def programs(self, definitions: Sequence[Definition]) -> dict[str, cl.Program]:
        """For each function's name, a program that holds it."""
        wanted = {each.name: each for each in definitions}
        with _ONE_BUILD_AT_A_TIME, warnings.catch_warnings():
            # Some drivers write a log for every build that succeeds.
            warnings.simplefilter("ignore", cl.CompilerWarning)
            found = {name: self._loaded[name] for name in wanted if name in self._loaded}
            missing = [each for name, each in wanted.items() if name not in found]
            if missing:
                self._require_room(0)
            if missing and switches.enabled("kernel_cache"):
                found |= self._through_the_cache(missing)
            else:
                for first in range(0, len(missing), _FUNCTIONS_A_PROGRAM):
                    found |= self._compile(missing[first : first + _FUNCTIONS_A_PROGRAM], None)
            self._loaded.update(found)
        return found

    def forget(self) -> None:
        """From here on, functions are found on disk as a new process would find them."""
        self._loaded.clear()

    def alone(self, source: str) -> cl.Program:
        """A user's source, as a program to itself."""
        with _ONE_BUILD_AT_A_TIME, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            if source not in self._alone:
                self._require_room(1)
                self._alone[source] = self._from_source(source, "-cl-kernel-arg-info")
                self._record()
                self.compiled += 1
            return self._alone[source]

    def keep_code(self) -> None:
        if self._pocl:
            with _ONE_BUILD_AT_A_TIME:
                self._record()

    def _through_the_cache(self, missing: list[Definition]) -> dict[str, cl.Program]:
        """Processes that lack the same functions each build some, and find the rest on disk."""
        folder = cache_folder() / "kernels"
        if self._keeps_source:
            disk = DiskCache(folder / "sources", _MOST_SOURCE_BYTES)
        else:
            disk = DiskCache(folder / "binaries", _MOST_BINARY_BYTES)
        wanted = {self._key(each.name): each for each in missing}

        def build(keys: list[str]) -> dict[str, cl.Program]:
            programs = self._compile([wanted[key] for key in keys], disk)
            return {self._key(name): program for name, program in programs.items()}

        batches = disk.obtain(list(wanted), _FUNCTIONS_A_PROGRAM, self._load, build)
        found = next(batches)
        for batch in batches:
            if self._keeps_source:
                with pocl_threads.unpinned():
                    for key in (key for key in wanted if key in batch):
                        self._finish(wanted[key], batch[key], disk)
            self._record()
            found = found | batch
        return {key.partition("_")[2]: program for key, program in found.items()}

    def _finish(self, definition: Definition, program: cl.Program, disk: DiskCache) -> None:
        """Has PoCL make a function's machine code, unless another process is doing so.

        It would otherwise wait for the first launch, which replicas reach at the same moment.
        """
        if definition.idle_arguments is None:
            return
        with disk.claimed([self._key(definition.name)], wait=False) as mine:
            if mine:
                function = cl.Kernel(program, definition.name)
                for number, value in enumerate(definition.idle_arguments):
                    function.set_arg(number, value)
                cl.enqueue_nd_range_kernel(self._queue, function, (1,), (1,)).wait()

    def _key(self, name: str) -> str:
        return f"{self._identity}_{name}"

    def _load(self, entry: Entry) -> dict[str, cl.Program]:
        # A driver may refuse a binary that it made before some change to the machine.
        with suppress(cl.Error):
            return dict.fromkeys(entry.names, self._restored(entry.program))
        return {}

    def _restored(self, stored: bytes) -> cl.Program:
        if self._keeps_source:
            return self._from_source(stored.decode())
        return self._built(cl.Program(self.context, [self._device], [stored]))

    def _compile(self, batch: list[Definition], disk: DiskCache | None) -> dict[str, cl.Program]:
        source, names = program_source(batch, self._target), [each.name for each in batch]
        self._require_room(len(batch))
        program = self._from_source(source)
        self.compiled += len(batch)
        if disk:
            stored = source.encode() if self._keeps_source else bytes(program.binaries[0])
            disk.store(Entry(tuple(map(self._key, names)), stored))
        return dict.fromkeys(names, program)

    def _from_source(self, source: str, *options: str) -> cl.Program:
        if self._pocl:
            self._pocl.check(source)
        try:
            return self._built(cl.Program(self.context, source), *options)
        except cl.Error:
            # The disk may have filled meanwhile, which a build's log does not say.
            self._require_room(0)
            raise

    def _require_room(self, functions: int) -> None:
        if self._pocl:
            self._pocl.require_room(functions)

    def _record(self) -> None:
        if self._pocl:
            self._pocl.record()

    def _built(self, program: cl.Program, *options: str) -> cl.Program:
        # pyopencl's own cache is off: a killed process can leave it locked.
        return program.build([*self._options, *options], cache_dir=False)  # type: ignore[arg-type]
