"""A `py_func` that names no host shares the objects of a program whose workers are remote."""

import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import dataflow as df

NUMPY = df.LogicalDevice("CPU", driver="numpy")


@pytest.mark.parametrize("pin", [None, "/cpu:0"])
def test_it_sees_and_changes_the_programs_objects(pin, tmp_path, monkeypatch):
    seen, settings, rows, scale, count = [], SimpleNamespace(shift=1), iter(range(9)), 1, 0

    def counted():
        nonlocal count
        count += 1
        return count

    functions = {
        "appends": lambda: seen.append(7) or 0,
        "reads": lambda: settings.shift,
        "iterates": rows.__next__,
        "rebound": lambda: sum(scale for _ in range(2)),
        "counts": counted,
        "draws": lambda: np.random.randint(1 << 30),
        "lists": lambda: len(os.listdir()),
        "alone": lambda: os.getpid(),
    }
    with df.device(pin):
        fetches = {name: df.py_func(f, [], df.int64) for name, f in functions.items()}
    with df.Session(devices=[NUMPY]) as session:
        session.run(fetches)
        settings.shift, scale = 5, 3
        np.random.seed(0)
        monkeypatch.chdir(tmp_path)
        results = session.run(fetches)
        assert results.pop("alone") == session.devices[0].pid != os.getpid()
    drawn = np.random.RandomState(0).randint(1 << 30)
    expected = {"appends": 0, "reads": 5, "iterates": 1, "rebound": 6, "counts": 2, "draws": drawn}
    assert (results, seen, count) == (expected | {"lists": 0}, [7, 7], 2)


def test_a_timeout_abandons_one_that_hangs_and_its_errors_still_arrive(local_session):
    released, table = threading.Event(), {"known": 3}
    hanging = df.py_func(released.wait, [], df.bool)
    key = df.placeholder(df.string, [])
    found = df.py_func(lambda name: table[name.decode()], [key], df.int32)
    session = local_session(devices=[NUMPY], timeout=1)
    with pytest.raises(df.errors.DeadlineExceededError, match=r"py_func .* still running"):
        session.run(hanging)
    released.set()
    assert session.run(found, {key: "known"}) == 3
    with pytest.raises(KeyError):
        session.run(found, {key: "other"})
