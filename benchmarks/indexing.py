"""Scatters, sorts and scans beside NumPy, and sparse updates as the table grows.

POCL_DEVICES=basic python benchmarks/indexing.py

Each time is the shortest of several whole runs, on variables, so that nothing large is fed.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import dataflow as df
from workers.session import LocalSession

rng = np.random.default_rng(0)


def milliseconds(call: Callable[[], Any], repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def floats(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def summed(rows: int, updates: np.ndarray, ids: np.ndarray) -> None:
    np.add.at(np.zeros((rows, *updates.shape[1:]), np.float32), ids, updates)


def beside_numpy(name: str, ours: Callable, theirs: Callable, *arrays: np.ndarray) -> None:
    with df.Graph().as_default(), LocalSession(devices=1) as sess:
        result = ours(*map(df.Variable, arrays))
        keep = df.Variable(df.zeros(result.shape, result.dtype)).assign(result).op
        a, b = milliseconds(partial(sess.run, keep)), milliseconds(partial(theirs, *arrays), 3)
    print(f"{name:42}{a:8.2f} ms   NumPy {b:8.2f} ms   {b / a:6.1f}x")


def sparse_updates(rows: int) -> None:
    with df.Graph().as_default(), LocalSession(devices=1) as sess:
        table, at = df.Variable(df.zeros([rows, 32])), df.placeholder(df.int32, [None])
        add, put = df.scatter_add(table, at, 1.0).op, table[at[0]].assign(1.0).op
        feeds = {at: rng.integers(0, rows, 256)}
        a, b = (milliseconds(partial(sess.run, op, feeds), 50) for op in (add, put))
    print(f"table of {rows:>9,} x 32: add to 256 rows {a:.3f} ms, assign one row {b:.3f} ms")


def main() -> None:
    for rows in 1_000, 1_000_000:
        sparse_updates(rows)
    for rows, count, columns in (50_000, 8192, 128), (100, 100_000, 64), (1000, 1_000_000, 1):
        beside_numpy(
            f"sum {count:,} x {columns} into {rows:,} rows",
            partial(df.unsorted_segment_sum, num_segments=rows),
            partial(summed, rows),
            floats(count, columns),
            rng.integers(0, rows, count, np.int32),
        )
    stable = partial(np.argsort, kind="stable")
    for shape in (1_000_000,), (1000, 1000), (5000, 100), (50_000, 10):
        beside_numpy(f"stable argsort {shape}", df.argsort, stable, floats(*shape))
    beside_numpy(
        "top 10 of (32, 50000)",
        lambda x: df.nn.top_k(x, 10).indices,
        lambda x: np.argpartition(x, -10),
        floats(32, 50_000),
    )
    for shape, axis in ((1_000_000,), 0), ((1000, 1000), 0), ((1000, 1000), 1):
        ours, theirs = partial(df.cumsum, axis=axis), partial(np.cumsum, axis=axis)
        beside_numpy(f"cumsum {shape} along {axis}", ours, theirs, floats(*shape))


if __name__ == "__main__":
    main()
