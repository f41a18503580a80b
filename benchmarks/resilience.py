"""How long a killed worker holds up training, and whether a long job leaks.

python benchmarks/resilience.py [--steps 100000] [--sessions 100]
"""

import argparse
import os
import signal
import statistics
import time
import warnings

import numpy as np
import psutil

import dataflow as df

KILLS = 6
# Ray deals a worker's calls among its threads, and each takes memory when it is first used.
WARM_UP = 30


def model():
    x = hidden = df.placeholder(df.float32, [None, 64])
    for _ in range(2):
        hidden = df.tanh(hidden @ df.Variable(df.truncated_normal([64, 64], stddev=0.1)))
    loss = df.reduce_mean(df.square(hidden - x))
    return [loss, df.train.AdamOptimizer().minimize(loss)], {x: np.ones((32, 64), np.float32)}


def open_session():
    return df.Session(devices=2, strategy=df.distribute.MirroredStrategy())


def usage(session):
    """MiB, open files and threads, over the driver and its workers."""
    processes = [psutil.Process(), *(psutil.Process(device.pid) for device in session.devices)]
    rows = [(x.memory_info().rss / 2**20, x.num_fds(), x.num_threads()) for x in processes]
    return np.sum(rows, axis=0)


def report(what, before, after):
    parts = zip(("MiB", "files", "threads"), before, after, strict=True)
    print(f"{what}: " + ", ".join(f"{old:.0f} -> {new:.0f} {unit}" for unit, old, new in parts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--sessions", type=int, default=100)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*has died")
    step = model()

    with open_session() as session:
        pauses = []
        for kill in range(KILLS):
            session.run(*step)
            os.kill(session.devices[kill % 2].pid, signal.SIGKILL)
            start = time.perf_counter()
            session.run(*step)
            pauses.append(time.perf_counter() - start)
        median = statistics.median(pauses)
        print(
            f"From a kill to the end of its step: median {median:.2f} s, most {max(pauses):.2f} s"
        )
        for _ in range(1000):
            session.run(*step)
        before = usage(session)
        for _ in range(arguments.steps):
            session.run(*step)
        report(f"Over {arguments.steps:,} steps", before, usage(session))

    readings = []
    for _ in range(arguments.sessions + WARM_UP + 1):
        with open_session() as session:
            session.run(*step)
            readings.append(usage(session))
    report(f"Over the first {WARM_UP} Sessions", readings[0], readings[WARM_UP])
    report(f"Over {arguments.sessions} more", readings[WARM_UP], readings[-1])


if __name__ == "__main__":
    main()
