"""Opening a CSV file and a batched pass over it, in time and in memory, beside pandas.

python benchmarks/csv_files.py [--scale 0.1] [--batch 32] [--cpu] [FILE ...]

The target is a batched pass over the long file within three times `pandas.read_csv`'s time, in
memory that does not grow with the file. Each reader has a process of its own.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import dataflow as df

# Rows, columns, and how it is saved.
FILES: dict[str, tuple[int, int, dict[str, str]]] = {
    "long": (1_000_000, 10, {}),
    "longer": (3_000_000, 10, {}),
    "commas": (1_000_000, 10, {"sep": ";", "decimal": ","}),
    "mixed": (1_000_000, 10, {}),
    "wide": (10_000, 1_000, {}),
    "small": (150, 5, {}),
}
SHUFFLED, ROUNDS = 10_000, 3


def write(path: Path, name: str, scale: float) -> None:
    import pandas as pd

    rows, columns, options = FILES[name]
    rows, rng = max(int(rows * scale), 150), np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, columns - 1)).round(4)).add_prefix("x")
    frame["label"] = rng.integers(10, size=rows)
    if name == "mixed":
        frame["x0"] = rng.choice(["red", "pale green", "blue, or so"], rows)
        frame[["x1", "x2"]] = frame[["x1", "x2"]].mask(rng.random((rows, 2)) < 0.1)
    frame.to_csv(path, index=False, **options)


def measured(actions: list[Callable[[], object]], cpu: bool) -> list[float]:
    """The least seconds of each action, then the most MiB that the process gained."""
    clock = time.process_time if cpu else time.perf_counter
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    least = [float("inf")] * len(actions)
    try:
        for _ in range(ROUNDS):
            for number, action in enumerate(actions):
                start = clock()
                action()
                least[number] = min(least[number], clock() - start)
    finally:
        done.set()
    return [*least, (max(sizes) - sizes[0]) / 2**20]


def by_pandas(path: Path, name: str, cpu: bool) -> list[float]:
    import pandas as pd

    return measured([lambda: pd.read_csv(path, **FILES[name][2])], cpu)


def by_dataflow(path: Path, batch: int, cpu: bool) -> list[float]:
    # Neither reader's imports count.
    import dataflow.data.tables.survey  # noqa: F401

    opened: list[Any] = []

    def count(rows: Any) -> None:
        assert sum(len(labels) for _, labels in rows.batch(batch)) == len(rows)

    actions = [
        lambda: opened.append(df.data.Dataset.from_csv(path, label="label")),
        lambda: count(opened[-1]),
        lambda: count(opened[-1].shuffle(SHUFFLED)),
    ]
    return measured(actions, cpu)


def apart(action: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(action, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", help=f"some of {', '.join(FILES)}")
    parser.add_argument("--scale", type=float, default=1, help="of the number of rows")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, on a busy machine")
    given = parser.parse_args()
    print("| File | pandas, s | Open | Pass | Shuffled | Pass ÷ pandas | pandas, MiB | Ours |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in given.files or FILES:
            apart(write, path := Path(folder, "table.csv"), name, given.scale)
            theirs, their_size = apart(by_pandas, path, name, given.cpu)
            opening, plain, shuffled, size = apart(by_dataflow, path, given.batch, given.cpu)
            print(
                f"| {name} | {theirs:.3g} | {opening:.3g} | {plain:.3g} | {shuffled:.3g} "
                f"| {plain / theirs:.1f} | {their_size:.0f} | {size:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
