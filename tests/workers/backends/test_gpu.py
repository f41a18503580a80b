"""Copies that overlap kernels, on a CPU's driver. An event holds a queue back, as work would."""

import mmap
import threading

import numpy as np
import pyopencl as cl
import pytest

from dataflow.errors import ResourceExhaustedError
from dataflow.primitives import elementwise as each
from tests.workers.codegen.harness import case, cpu_device, given, node
from workers.backends import gpu, pinning, staging
from workers.backends.base import Call
from workers.backends.gpu import GpuBackend, backend_for

VALUES = np.arange(5000, dtype=np.float32)


@pytest.fixture
def device():
    backend = backend_for(cpu_device(), "gpu", own_memory=True)
    x, y = (backend.allocate(VALUES.nbytes) for _ in range(2))
    kernel = case(node(each.negative, given(VALUES))).kernel
    return backend, x, y, *backend.prepare([Call(kernel, (x,), (y,))])


def contents(backend, memory):
    into = np.empty_like(VALUES)
    backend.read(memory, into)
    return into


def held(backend, queue):
    gate = cl.UserEvent(backend.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    return lambda: gate.set_status(cl.command_execution_status.COMPLETE)


def test_copies_pass_kernels_that_do_not_concern_them(device):
    backend, x, y, negate = device
    other, into = backend.allocate(VALUES.nbytes), np.empty_like(VALUES)
    backend.write(x, VALUES)
    release = held(backend, backend.queue)
    negate()
    backend.write(other, VALUES + 1)
    backend.start_read(other, into).wait()
    release()
    np.testing.assert_array_equal(into, VALUES + 1)
    np.testing.assert_array_equal(contents(backend, y), -VALUES)


@pytest.mark.parametrize("slow", ["queue", "_uploads", "_downloads"])
def test_work_on_one_block_keeps_its_order_whichever_queue_is_slow(device, slow):
    backend, x, y, negate = device
    release, results = held(backend, getattr(backend, slow)), np.zeros((3, VALUES.size), np.float32)
    reads = []
    for number, into in enumerate(results):
        array = VALUES + number
        backend.write(x, array)
        array[:] = np.nan
        negate()
        reads.append(backend.start_read(y, into))
    # Time for the other queues to run ahead, if anything lets them.
    spare = cl.CommandQueue(backend.context)
    for _ in range(20):
        cl.enqueue_marker(spare).wait()
    release()
    for reading in reads:
        reading.wait()
    np.testing.assert_array_equal(results, -(VALUES + np.arange(3)[:, None]))


@pytest.fixture
def early_finish(monkeypatch):
    """A driver whose clFinish does not wait, and a way to make a backend's kernels slow."""
    monkeypatch.setattr(cl.CommandQueue, "finish", cl.CommandQueue.flush)
    return lambda backend: threading.Timer(0.2, held(backend, backend.queue)).start()


def test_a_gpu_is_up_to_date_after_a_step_though_clfinish_returns_early(device, early_finish):
    backend, x, y, negate = device
    backend.write(x, VALUES)
    backend.write(y, VALUES)
    early_finish(backend)
    negate()
    backend.finish()
    np.testing.assert_array_equal(contents(backend, y), -VALUES)


def test_the_hosts_memory_is_up_to_date_though_clfinish_returns_early(early_finish):
    backend, raw = backend_for(cpu_device()), np.zeros(VALUES.nbytes + 128, np.uint8)
    host = raw[-raw.ctypes.data % 128 :][: VALUES.nbytes]
    host.view(np.float32)[:] = VALUES
    memory, kernel = backend.wrap(host), case(node(each.negative, given(VALUES))).kernel
    (negate,) = backend.prepare([Call(kernel, (memory,), (memory,))])
    early_finish(backend)
    negate()
    backend.finish()
    np.testing.assert_array_equal(host.view(np.float32).copy(), -VALUES)


def test_a_large_tensor_passes_through_a_few_pinned_blocks(device, monkeypatch):
    monkeypatch.setattr(gpu, "LARGEST_BLOCK", 4096)
    monkeypatch.setattr(staging, "_MOST_BYTES", 8192)
    backend, x, y, negate = device
    backend.write(x, VALUES)
    negate()
    np.testing.assert_array_equal(contents(backend, y), -VALUES)
    assert backend.staging.nbytes == 8192


def test_a_pinned_slot_is_copied_where_it_lies(device, monkeypatch):
    monkeypatch.setattr(pinning, "SMALLEST_PINNED", 4096)
    monkeypatch.setattr(gpu, "SMALLEST_PINNED", 4096)
    backend, x, y, negate = device
    backend.pins_slots, slot = True, VALUES.copy()
    unpin = backend.pin(slot.view(np.uint8))
    np.testing.assert_array_equal(slot, VALUES)
    backend.start_write(x, slot)
    negate()
    backend.start_read(y, slot).wait()
    backend.finish()
    assert backend.staging.nbytes == 0
    unpin()
    np.testing.assert_array_equal(slot, -VALUES)
    backend.start_write(x, slot)
    assert backend.staging.nbytes > 0
    np.testing.assert_array_equal(contents(backend, x), -VALUES)


def test_no_page_is_pinned_twice_though_plans_overlay_their_slots(device, monkeypatch):
    monkeypatch.setattr(pinning, "SMALLEST_PINNED", 4096)
    monkeypatch.setattr(gpu, "SMALLEST_PINNED", 4096)
    backend, x, y, negate = device
    backend.pins_slots, make, held = True, cl.Buffer, {}

    class Refusing(make):
        def __init__(self, context, flags, hostbuf):
            first, last = (
                (hostbuf.ctypes.data + at) // mmap.PAGESIZE for at in (0, hostbuf.nbytes - 1)
            )
            assert all(last < a or b < first for a, b in held.values())
            super().__init__(context, flags, hostbuf=hostbuf)
            held[self.int_ptr] = first, last

        def release(self):
            del held[self.int_ptr]
            super().release()

    monkeypatch.setattr(cl, "Buffer", Refusing)
    size, segment = VALUES.nbytes, np.frombuffer(mmap.mmap(-1, 8 * VALUES.nbytes), np.uint8)
    plans = [(128, size + 128, 6 * size), (size // 2,), (size * 3 // 2,)]
    unpins = [backend.pin(*(segment[at : at + size] for at in plan)) for plan in plans]
    for starts, unpin, spans in zip(plans, unpins, (2, 1, 1), strict=True):
        assert len(held) == spans
        slot = segment[starts[0] : starts[0] + size].view(VALUES.dtype)
        slot[:] = VALUES
        backend.start_write(x, slot)
        negate()
        backend.start_read(y, slot).wait()
        backend.finish()
        np.testing.assert_array_equal(slot, -VALUES)
        unpin()
    assert not held and backend.staging.nbytes == 0


def test_kernels_are_flushed_in_batches_that_grow(device, monkeypatch):
    backend, x, _, negate = device
    backend.write(x, VALUES)
    backend.finish()
    launched, flushed_at = 0, []
    monkeypatch.setattr(cl.CommandQueue, "flush", lambda _: flushed_at.append(launched))
    for launched in range(1, 101):  # noqa: B007
        negate()
    backend.flush()
    assert flushed_at == [1, 3, 7, 15, 31, 63, 95, 100]
    backend.finish()


@pytest.mark.parametrize("size", [0, 1, (4 << 20) + 1, (8 << 20) - 3])
def test_the_hosts_threads_copy_every_byte(size):
    source = np.random.default_rng(0).integers(1, 256, size, np.uint8)
    block = np.zeros(8 << 20, np.uint8)
    staging.copy_on_host(block, source)
    assert np.array_equal(block[:size], source) and not block[size:].any()


def test_only_a_gpu_overlaps_and_it_can_be_switched_off(device, monkeypatch):
    assert isinstance(device[0], GpuBackend)
    assert not isinstance(backend_for(cpu_device()), GpuBackend)
    monkeypatch.setenv("DATAFLOW_DISABLE", "overlapped_copies")
    plain = backend_for(cpu_device(), own_memory=True)
    assert not isinstance(plain, GpuBackend) and not plain.uses_host_memory


def test_a_copy_that_fails_spoils_no_later_work(device):
    class Failed:
        def wait(self):
            code = cl.status_code.OUT_OF_RESOURCES
            raise cl.RuntimeError(cl._cl._ErrorRecord("clWaitForEvents", code, ""))

    backend, x, y, negate = device
    for _ in range(2):
        backend._uploaded[x.int_ptr] = event = Failed()
        backend.staging.hold(staging.PendingCopy(backend.staging.take(1), event))
    with pytest.raises(ResourceExhaustedError):
        backend.finish()
    negate()
    backend.write(x, VALUES)
    negate()
    np.testing.assert_array_equal(contents(backend, y), -VALUES)
