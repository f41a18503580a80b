"""Copies variables between the driver's arrays and the devices, a window at a time.

    an array, or a file <--> the transport's window <--> the device's memory

So neither process holds a second copy, and the replicas on the driver's host all read one window.
A call tells each worker what lies where. The bytes go in that call if there are few of them, if the
transport has no window, or if it has failed.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from dataflow.lowering.fills.fill import Fill, HostValue, ranges
from dataflow.lowering.fills.terms import range_of
from dataflow.support.file_arrays import Array, blocks, copy
from workers.driver.worker_group import WorkerGroup
from workers.runtime.memory import Key
from workers.runtime.worker_session import Extent
from workers.support.headroom import TO_SEND, require_headroom
from workers.support.liveness import TICK_SECONDS
from workers.transport.base import (
    GET,
    GONE,
    NO_PAYLOAD,
    PUT,
    REPLY,
    WINDOW_BYTES,
    WINDOW_EDGE,
    WindowedTransport,
    padded,
)

# Ray puts larger arguments and results, from 100 KB, in its object store.
_FEW_BYTES = 64 << 10

# The variable in which `compute` works, and its size.
SCRATCH, _SCRATCH_BYTES = ":fill", 32 << 20

# They count down, so that a late reply is never taken for the report of a run.
_exchanges = itertools.count(-1, -1)

# The extents that one window holds, each with the part of the driver's array that it stands for.
_Batch: TypeAlias = list[tuple[Extent, Array]]


class Upload(NamedTuple):
    devices: tuple[int, ...]
    key: Key
    value: HostValue  # an array may have any strides


class Download(NamedTuple):
    device: int
    key: Key
    into: Array  # it may have any strides


def write(worker_group: WorkerGroup, uploads: Iterable[Upload]) -> None:
    """The devices compute a Fill themselves, unless they might round it differently."""
    fills: dict[int, dict[Key, Fill]] = defaultdict(dict)
    sent: dict[tuple[int, ...], list[tuple[Key, HostValue]]] = defaultdict(list)
    for devices, key, value in uploads:
        if isinstance(value, Fill) and value.is_portable:
            for device in devices:
                fills[device][key] = value
        else:
            sent[devices].append((key, value))
    if fills:
        worker_group.call("fill_variables", {device: (x,) for device, x in fills.items()})
    for devices, values in sent.items():
        for batch in _batches(values):
            transport, data = _window_for(worker_group, batch)
            for extent, part in batch:
                copy(part, _view(data, extent, part))
            if transport and (remote := transport.remote.intersection(devices)):
                _exchange(worker_group, transport, PUT, remote, data)
            arguments = [extent for extent, _ in batch], None if transport else data
            worker_group.call("write_variables", dict.fromkeys(devices, arguments))


def read(worker_group: WorkerGroup, downloads: Iterable[Download]) -> None:
    asked: dict[int, list[tuple[Key, HostValue]]] = defaultdict(list)
    for device, key, into in downloads:
        asked[device].append((key, into))
    for device, arrays in asked.items():
        for batch in _batches(arrays):
            transport, data = _window_for(worker_group, batch)
            arguments = [extent for extent, _ in batch], transport is not None
            answer = worker_group.call("read_variables", {device: arguments})[device]
            if transport is None:
                data = answer
            elif device in transport.remote:
                data = _exchange(worker_group, transport, GET, [device], data)
            for extent, part in batch:
                copy(_view(data, extent, part), part)


def compute(worker_group: WorkerGroup, fill: Fill, into: Array) -> None:
    """Have the first device compute a Fill's elements, a part at a time."""
    discard = partial(worker_group.call, "discard_variables", {0: ([SCRATCH],)})
    # One that Ctrl-C left there may be smaller.
    discard()
    for start, stop, part in ranges(into, _SCRATCH_BYTES):
        write(worker_group, [Upload((0,), SCRATCH, range_of(fill, start, stop))])
        read(worker_group, [Download(0, SCRATCH, part)])
    discard()


def _batches(values: Iterable[tuple[Key, HostValue]]) -> Iterator[_Batch]:
    batch: _Batch = []
    used = 0
    for key, value in values:
        offset = 0
        for part in _parts(value):
            if used + part.nbytes > WINDOW_BYTES:
                yield batch
                batch, used = [], 0
            batch.append((Extent(key, value.nbytes, offset, used, used + part.nbytes), part))
            offset, used = offset + part.nbytes, used + padded(part.nbytes)
    if batch:
        yield batch


def _parts(value: HostValue) -> Iterator[Array]:
    """The elements in row-major order, in parts that each fit a window. An array's are views."""
    if isinstance(value, Fill):
        count = WINDOW_BYTES // value.type.dtype.size
        for start in range(0, value.type.size, count):
            yield value.elements(start, min(start + count, value.type.size))
    elif value.nbytes <= WINDOW_BYTES:
        yield value
    else:
        yield from (value[x] for x in blocks(value.shape, value.dtype.itemsize, WINDOW_BYTES))


def _view(data: np.ndarray, extent: Extent, like: Array) -> np.ndarray:
    return data[extent.start : extent.stop].view(like.dtype).reshape(like.shape)


def _window_for(
    worker_group: WorkerGroup, batch: _Batch
) -> tuple[WindowedTransport | None, np.ndarray]:
    """Bytes for a batch, and the transport whose window they are, unless they go in a call."""
    # A call that Ctrl-C left running may still be using the window.
    worker_group.settle()
    nbytes, transport = batch[-1][0].stop, worker_group.transport
    if nbytes <= _FEW_BYTES:
        return None, np.zeros(nbytes, np.uint8)
    if isinstance(transport, WindowedTransport) and not worker_group.fault:
        return transport, transport.window()[:nbytes]
    require_headroom(nbytes, TO_SEND)
    return None, np.zeros(nbytes, np.uint8)


def _exchange(
    worker_group: WorkerGroup,
    transport: WindowedTransport,
    kind: int,
    devices: Iterable[int],
    data: np.ndarray,
) -> np.ndarray:
    """Send these bytes to the windows of workers on other hosts, or get as many from one."""
    number, waiting = next(_exchanges), set(devices)
    for device in waiting:
        transport.post(
            device, kind, number, data.nbytes, {WINDOW_EDGE: data} if kind == PUT else NO_PAYLOAD
        )
    while waiting:
        messages = list(transport.receive(TICK_SECONDS))
        for reply, exchange, source, _, payload in messages:
            if reply == GONE:
                raise worker_group.died(source)
            if (reply, exchange) == (REPLY, number):
                waiting.discard(source)
                data = payload.get(WINDOW_EDGE, data) if payload else data
        if not messages:
            worker_group.check_health()
    return data
