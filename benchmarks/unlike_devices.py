"""Do a fast device and a slow one add up?

    python benchmarks/unlike_devices.py [--slow busy|numpy] [--seconds S] [--rounds N]

With `busy`, two other programs spin on the slow device's core, so it gets a third of it, and
nothing tells the Session so. With `numpy`, the slow device uses the NumPy driver. The target is for
shares="auto" to reach 90% of the two devices' summed throughput.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

import numpy as np

import dataflow as df

BATCH = 512


def model():
    images, labels = df.placeholder(df.float32, [None, 28, 28, 1]), df.placeholder(df.int64, [None])

    def weights(*shape):
        return df.Variable(df.truncated_normal(shape, stddev=0.05, seed=0))

    hidden = images
    for before, after in ((1, 32), (32, 64)):
        hidden = df.nn.conv2d(hidden, weights(3, 3, before, after), 1, "SAME") + weights(after)
        hidden = df.nn.max_pool(df.nn.relu(hidden), 2, 2, "SAME")
    hidden = df.nn.relu(df.reshape(hidden, [-1, 3136]) @ weights(3136, 128) + weights(128))
    losses = df.nn.sparse_softmax_cross_entropy_with_logits(
        labels=labels, logits=hidden @ weights(128, 10)
    )
    random = np.random.default_rng(0)
    feeds = {
        images: random.standard_normal((BATCH, 28, 28, 1), np.float32),
        labels: random.integers(10, size=BATCH),
    }
    return df.train.AdamOptimizer().minimize(df.reduce_mean(losses)), feeds


@contextmanager
def crowded(pid, programs):
    """With that many programs spinning on the cores of this worker."""
    with ExitStack() as cleanup:
        for _ in range(programs):
            spinner = subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
            cleanup.callback(spinner.wait)
            cleanup.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, os.sched_getaffinity(pid))
        yield


def throughput(session, step, feeds, seconds):
    """Rows a second, once a plan has stood for that long. Pauses to plan again are left out."""
    times, shares, deadline = [], None, time.monotonic() + 8 * seconds
    while sum(times) < seconds and (time.monotonic() < deadline or len(times) < 3):
        start = time.perf_counter()
        session.run(step, feeds)
        times.append(time.perf_counter() - start)
        if (latest := session.plan(step, feeds).shares) != shares:
            session.run(step, feeds)
            times, shares = [], latest
    return BATCH / statistics.fmean(times), list(shares.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--slow", choices=["busy", "numpy"], default="busy")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each turn")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    step, feeds = model()
    fast = df.LogicalDevice("CPU", cores=1)
    slow = fast if arguments.slow == "busy" else df.LogicalDevice("CPU", cores=1, driver="numpy")
    mirrored = df.distribute.MirroredStrategy
    ways = {
        "fast alone": ([fast], None),
        "slow alone": ([slow], None),
        "even": ([fast, slow], mirrored()),
        "auto": ([fast, slow], mirrored(shares="auto")),
    }
    turns, shares = defaultdict(list), {}
    with ExitStack() as stack:
        sessions = {
            name: stack.enter_context(df.Session(devices=devices, strategy=strategy))
            for name, (devices, strategy) in ways.items()
        }

        def turn(name, seconds):
            programs = 2 if arguments.slow == "busy" and name != "fast alone" else 0
            with crowded(sessions[name].devices[-1].pid, programs):
                rate, shares[name] = throughput(sessions[name], step, feeds, seconds)
            return rate

        for session in sessions.values():
            session.run(step, feeds)
        turn("auto", 3 * arguments.seconds)  # while the shares settle
        # The Sessions take turns, so that a change in the machine's speed falls on all alike.
        for name in list(ways) * arguments.rounds:
            turns[name].append(turn(name, arguments.seconds))
    rates = {name: statistics.median(each) for name, each in turns.items()}
    for name, rate in rates.items():
        print(f"{name:11}{rate:8,.0f} rows/s  {shares[name] or ''}")
    auto, alone = rates["auto"], rates["fast alone"]
    print(f"The slow device is {alone / rates['slow alone']:.1f} times slower. Auto shares give:")
    print(f"  {auto / (alone + rates['slow alone']):.0%} of the sum of the two (target 90%)")
    print(f"  {auto / rates['even']:.2f} times even shares")
    print(f"  {auto / alone:.2f} times the fast device alone")


if __name__ == "__main__":
    main()
