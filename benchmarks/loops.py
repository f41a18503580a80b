"""What an iteration costs, and a recurrent training step as a loop against one written out.

python -m benchmarks.loops [--devices N] [--only iterations|recurrent|lengths]

Each line also gives the round trips to the workers, and the plans that were made. For the same
figures with the driver running the loops, set DATAFLOW_DISABLE=worker_control.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import dataflow as df

BATCH, WIDTH, LENGTH = 64, 256, 48


def least_seconds(*actions: Callable[[], object], rounds: int = 7) -> list[float]:
    """The actions take turns, so that a busy machine slows them alike."""
    least = [float("inf")] * len(actions)
    for _ in range(rounds):
        for number, action in enumerate(actions):
            start = time.perf_counter()
            action()
            least[number] = min(least[number], time.perf_counter() - start)
    return least


def round_trips(session: Any, action: Callable[[], object]) -> int:
    before = session._runner.runs
    action()
    return int(session._runner.runs - before)


def iterations(session: Any) -> None:
    count, v = df.placeholder(df.int32, []), df.Variable(np.ones(16, np.float32))
    counted = df.while_loop(lambda i, _: i < count, lambda i, x: (i + 1, x + v), [0, v])[1]
    limit = df.cast(count, df.float32)
    tested = df.while_loop(lambda x: x[0] <= limit, lambda x: x + v, [v])
    plain = v + v
    for n in (200, 2000):
        a, b, step = least_seconds(
            lambda n=n: session.run(counted, {count: n}),
            lambda n=n: session.run(tested, {count: n}),
            lambda: session.run(plain),
        )
        trips = round_trips(session, lambda n=n: session.run(tested, {count: n}))
        print(
            f"{n:5} iterations: {a / n * 1e6:5.1f} µs each if counted, {b / n * 1e6:5.1f} µs if "
            f"data ends the loop ({trips} round trips); a whole small run takes {step * 1e6:.0f} µs"
        )


def recurrent(session: Any) -> None:
    rng = np.random.default_rng(0)
    x = df.placeholder(df.float32, [None, None, WIDTH])
    w = df.Variable(rng.normal(size=(2 * WIDTH, WIDTH)).astype(np.float32) / WIDTH)

    def cell(state: Any, row: Any) -> Any:
        return df.tanh(df.concat([state, row], 1) @ w)

    first = df.zeros([df.shape(x)[0], WIDTH])
    looped, written = df.foldl(cell, df.transpose(x, [1, 0, 2]), first), first
    for position in range(LENGTH):
        written = cell(written, x[:, position])
    optimizer = df.train.GradientDescentOptimizer(1e-3)
    steps = [optimizer.minimize(df.reduce_mean(state * state)) for state in (looped, written)]
    feeds = {x: rng.normal(size=(BATCH, LENGTH, WIDTH)).astype(np.float32)}
    runs = [lambda step=step: session.run(step, feeds) for step in steps]
    for name, (loop, flat) in (
        ("first", least_seconds(*runs, rounds=1)),
        ("steady", least_seconds(*runs)),
    ):
        print(
            f"{name:6} training step of {LENGTH} iterations: {loop * 1e3:.1f} ms as a loop, "
            f"{flat * 1e3:.1f} ms written out ({loop / flat:.2f}x)"
        )


def lengths(session: Any) -> None:
    """Two LSTM layers, trained on one length and then on lengths that they have not seen."""
    x = df.placeholder(df.float32, [None, None, WIDTH])
    y = x
    for _ in range(2):
        y = df.layers.LSTM(WIDTH, return_sequences=True)(y)
    step = df.train.AdamOptimizer().minimize(df.reduce_mean(y * y))
    data = np.random.default_rng(0).normal(size=(32, 120, WIDTH)).astype(np.float32)

    def train(length: int) -> Callable[[], object]:
        return lambda: session.run(step, {x: data[:, :length]})

    first, second = least_seconds(train(100), train(110), rounds=1)
    (steady,), plans = least_seconds(train(100)), session._device_set.plans
    before, new = len(plans._entries), least_seconds(*map(train, range(96, 105, 2)), rounds=1)
    made = len(plans._entries) - before
    print(
        f"LSTM step of 100 iterations: {steady * 1e3:.1f} ms in {round_trips(session, train(100))} "
        f"round trips. The first took {first:.1f} s, the first of another length {second:.1f} s, "
        f"and later new lengths {np.median(new) * 1e3:.1f} ms, with {made} new plans"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parts = {part.__name__: part for part in (iterations, recurrent, lengths)}
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    devices = arguments.devices
    strategy = df.distribute.MirroredStrategy() if devices > 1 else None
    with df.Session(devices=devices, strategy=strategy) as session:
        for name in [arguments.only] if arguments.only else parts:
            parts[name](session)


if __name__ == "__main__":
    main()
