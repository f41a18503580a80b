"""What being able to recover adds to a step: the log of its feeds, and its share of the snapshots.

python benchmarks/recovery_cost.py [--seconds 35] [--only "wide, sharded"]

Two Sessions take turns, one with DATAFLOW_DISABLE=snapshots. The times are means, so the snapshots
count. A large state's first one comes after 30 seconds. The target is under 5%.
"""

import argparse
import os
import time
from unittest import mock

import numpy as np

import dataflow as df

TURN_SECONDS = 0.02
# Long enough for the log to have touched its pages, which it then reuses.
WARM_SECONDS = 2
distribute = df.distribute
# The layers' widths, the rows of a batch, and the strategy.
CASES = {
    "tiny, pipeline": ([32, 32, 32, 10], 16, distribute.PipelineStrategy(microbatches=2)),
    "MNIST's, sharded": ([784, 256, 10], 128, distribute.ShardedStrategy(shares="even")),
    "large feeds, pipeline": ([3072, 512, 512, 10], 1024, distribute.PipelineStrategy()),
    "wide, sharded": ([1024, 4096, 4096, 10], 128, distribute.ShardedStrategy(shares="even")),
}


def training(widths, rows):
    x = hidden = df.placeholder(df.float32, [None, widths[0]])
    for width in widths[1:]:
        hidden = df.layers.Dense(width, activation="tanh")(hidden)
    loss = df.reduce_mean(df.square(hidden - 0.5))
    batch = np.random.default_rng(0).standard_normal((rows, widths[0]), np.float32)
    return [loss, df.train.AdamOptimizer(1e-5).minimize(loss)], {x: batch}


def opened(strategy, switch):
    with mock.patch.dict(
        os.environ, DATAFLOW_DISABLE=f"{os.getenv('DATAFLOW_DISABLE', '')} {switch}"
    ):
        return df.Session(devices=2, strategy=strategy, deterministic=True)


def measure(name, seconds):
    widths, rows, strategy = CASES[name]
    step = training(widths, rows)
    with opened(strategy, "") as logged, opened(strategy, "snapshots") as plain:
        totals, journal = {logged: np.zeros(2), plain: np.zeros(2)}, logged._device_set.journal
        for session in (*totals, *totals):
            session.run(*step)
        assert journal.runs == 2 and plain._device_set.journal.runs == 0
        warm = time.perf_counter() + WARM_SECONDS
        while time.perf_counter() < warm:
            logged.run(*step)
        before = journal.seconds
        while totals[plain][0] < seconds:
            for session, total in totals.items():
                began, count = time.perf_counter(), 0
                while (spent := time.perf_counter() - began) < TURN_SECONDS or not count:
                    session.run(*step)
                    count += 1
                total += spent, count
        ours, theirs = (spent / count for spent, count in totals.values())
        share = (journal.seconds - before) / totals[logged][0]
    print(
        f"{name:22} {theirs * 1e3:8.3f} ms, and {ours * 1e3:8.3f} when it can recover: "
        f"{ours / theirs - 1:+.1%}. Snapshots took {share:.1%} of the time."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=35)
    parser.add_argument("--only", choices=CASES, action="append")
    arguments = parser.parse_args()
    for name in arguments.only or CASES:
        with df.Graph().as_default():
            measure(name, arguments.seconds)


if __name__ == "__main__":
    main()
