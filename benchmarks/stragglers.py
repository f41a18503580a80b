"""What a backup worker, or asynchronous steps, gain when one worker of three is slow.

python benchmarks/stragglers.py

The straggler's process is stopped and continued by signals, so that it gets only a tenth of the
time, as on a machine that something else is using.
"""

import os
import signal
import statistics
import threading
import time
from contextlib import contextmanager, nullcontext

import numpy as np

import dataflow as df

WIDTH, BATCH = 256, 192
STOPPED_SECONDS, RUNNING_SECONDS = 0.018, 0.002
MODES = {
    "synchronous": {},
    "one backup worker": {"backup_workers": 1},
    "asynchronous": {"synchronous": False, "max_staleness": 8},
}


@contextmanager
def throttled(pid):
    done = threading.Event()

    def throttle():
        while not done.is_set():
            os.kill(pid, signal.SIGSTOP)
            try:
                time.sleep(STOPPED_SECONDS)
            finally:
                os.kill(pid, signal.SIGCONT)
            time.sleep(RUNNING_SECONDS)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def model():
    x = hidden = df.placeholder(df.float32, [None, WIDTH])
    for _ in range(3):
        hidden = df.tanh(hidden @ df.Variable(df.truncated_normal([WIDTH, WIDTH], stddev=0.05)))
    step = df.train.GradientDescentOptimizer(0.01).minimize(df.reduce_mean(df.square(hidden - x)))
    return step, {x: np.random.default_rng(0).standard_normal((BATCH, WIDTH), np.float32)}


def step_seconds(session, step, feeds, seconds):
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 5:
        session.run(step, feeds)
        times.append(time.perf_counter() - start)
    return times


def main():
    step, feeds = model()
    devices, sessions = [df.LogicalDevice("CPU", cores=1)] * 4, {}
    for name, arguments in MODES.items():
        strategy = df.distribute.ParameterServerStrategy(**arguments)
        sessions[name] = df.Session(devices=devices, strategy=strategy, deterministic=True)
        step_seconds(sessions[name], step, feeds, 0)
    for is_slow in (False, True):
        times = {name: [] for name in MODES}
        for _ in range(3):
            for name, session in sessions.items():
                with throttled(session.devices[-1].pid) if is_slow else nullcontext():
                    times[name] += step_seconds(session, step, feeds, 0.5)
                # Reading the variables ends the steps in progress.
                session.run(df.trainable_variables())
        print("With one straggler:" if is_slow else "With no straggler:")
        usual = statistics.median(times["synchronous"])
        for name, each in times.items():
            median, mean = statistics.median(each), statistics.mean(each)
            print(
                f"  {name:20}median {median * 1e3:6.2f} ms, mean {mean * 1e3:6.2f} ms"
                f"{usual / median:7.2f}× as fast as synchronous"
            )
    for session in sessions.values():
        session.close()


if __name__ == "__main__":
    main()
