"""Arrays in files. The oracle is NumPy's own indexing."""

import os

import numpy as np
import pytest

from dataflow.errors import ResourceExhaustedError, UnavailableError
from dataflow.support import file_arrays, spool
from dataflow.support.file_arrays import FileArray, blocks, copy
from dataflow.support.spool import Spool


@pytest.mark.parametrize(("block", "run"), [(1 << 20, 1 << 12), (64, 16), (200, 1 << 12), (8, 1)])
def test_boxes_are_read_and_written_as_numpy_would(block, run, monkeypatch):
    monkeypatch.setattr(file_arrays, "BLOCK_BYTES", block)
    monkeypatch.setattr(file_arrays, "_SHORTEST_RUN", run)
    rng, file = np.random.default_rng(block), spool.on_disk()
    file.reserve(1 << 16)
    for _ in range(150):
        shape = tuple(map(int, rng.integers(1, 7, rng.integers(5))))
        expected, stored = rng.random(shape), FileArray(file, 24, shape, np.dtype("f8"))
        copy(expected, stored)
        bounds = (sorted(rng.integers(size + 1, size=2)) for size in shape)
        box = (*(slice(*x) if rng.random() < 0.6 else slice(None) for x in bounds), ...)
        np.testing.assert_array_equal(np.asarray(stored[box]), expected[box])
        expected[box] = fresh = rng.random(expected[box].shape[::-1]).T
        for index in blocks(fresh.shape, 8, 100):
            assert fresh[index].nbytes <= 100
            copy(fresh[index], stored[box][index])
        copy(stored, found := np.empty(shape[::-1]).T)
        np.testing.assert_array_equal(found, expected)


def test_a_spool_fills_the_heap_then_memory_then_the_disk_and_gives_room_back(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(spool, "HEAP_BYTES", size := 1 << 16)
    monkeypatch.setattr(spool, "folder", lambda: str(tmp_path))
    room, values = Spool(size, 2 * size), np.arange(size).astype(np.uint8)
    heap, memory, first, second = (room.copy(values) for _ in range(4))
    assert isinstance(heap, np.ndarray) and first.file is second.file is not memory.file
    assert os.listdir(tmp_path) == [] and not os.fstat(first.file.descriptor).st_mode & 0o077
    with pytest.raises(ResourceExhaustedError, match=f"{tmp_path} has room for 65,536"):
        room.copy(values)
    del first
    assert size <= os.fstat(second.file.descriptor).st_blocks * 512 < 2 * size
    np.testing.assert_array_equal([heap, memory, second], [values] * 3)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_bounded", [False, True])
def test_a_forked_child_never_reads_room_that_its_parent_gave_back(is_bounded, monkeypatch):
    monkeypatch.setattr(spool, "HEAP_BYTES", 0)
    stored = Spool(disk=1 << 20 if is_bounded else None).copy(values := np.arange(10_000))
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(reader, 1)
            os._exit(10 + np.array_equal(np.asarray(stored), values))
        except UnavailableError:
            os._exit(12)
        finally:
            os._exit(1)
    del stored
    os.write(writer, b".")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 11 + is_bounded
    os.close(reader)
    os.close(writer)


def test_with_no_bound_and_no_folder_the_heap_takes_the_rest(monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "HEAP_BYTES", 0)
    monkeypatch.setattr(spool, "folder", lambda: str(tmp_path / "missing"))
    values = np.arange(10_000)
    assert Spool().take(values) is values
