"""What the runtime adds to a step, beside a plain Ray actor call.

python benchmarks/overheads.py
"""

import statistics
import time

import numpy as np

import dataflow as df


def median_seconds(actions, rounds=7, seconds=0.15):
    """The best median of each action. They take turns, so that noise falls on all alike."""
    best = dict.fromkeys(actions, float("inf"))
    for _ in range(rounds):
        for name, action in actions.items():
            action()
            times, end = [], time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or len(times) < 3:
                action()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median(times))
    return best


def actor_call():
    import ray

    @ray.remote(num_cpus=0)
    class Idle:
        def nothing(self):
            pass

    actor = Idle.remote()
    return lambda: ray.get(actor.nothing.remote())


def counting_step(devices):
    """Each device adds to a counter of its own, so they also agree on a commit."""
    steps = []
    for device in devices:
        with df.device(device.name):
            steps.append(df.assign_add(df.Variable(0.0), 1.0))
    return df.group(*steps)


def crossing(devices, size):
    with df.device(devices[0].name):
        made = df.Variable(np.ones(size, np.float32)) + 1.0
    with df.device(devices[1].name):
        return df.reduce_max(made)


def open_and_plan():
    with df.Graph().as_default():
        x = df.placeholder(df.float32, [None, 8])
        y = df.reduce_sum(df.tanh(df.matmul(x, df.Variable(np.ones((8, 8), np.float32)))))
        start = time.perf_counter()
        with df.Session(devices=2) as session:
            session.plan(y, {x: np.ones((4, 8))})
            return time.perf_counter() - start


def main():
    with df.Session(devices=2) as shared, df.Session(devices=2, transport="ray") as store:
        devices = shared.devices
        x = df.placeholder(df.float32, [])
        with df.device(devices[0].name):
            y = x + 1.0
        both = counting_step(devices)
        one = np.float32(1)
        times = median_seconds(
            {
                "Ray actor call": actor_call(),
                "empty step, one device": lambda: shared.run(y, {x: one}),
                "empty step, two devices that commit": lambda: shared.run(both),
                "the same, by the object store": lambda: store.run(both),
            }
        )
        for name, seconds in times.items():
            ratio = seconds / times["Ray actor call"]
            print(f"{name:40}{seconds * 1e6:9.0f} µs {ratio:7.3f}× an actor call")

        for mebibytes in (1, 16):
            z = crossing(devices, mebibytes << 18)
            ours, theirs = median_seconds(
                {"shared": lambda z=z: shared.run(z), "store": lambda z=z: store.run(z)}, rounds=3
            ).values()
            name = f"step with a {mebibytes} MiB edge"
            print(f"{name:40}{ours * 1e6:9.0f} µs {ours / theirs:7.3f}× the object store's")

    seconds = statistics.median(open_and_plan() for _ in range(11))
    print(f"{'a further Session opens and plans':40}{seconds * 1e3:9.1f} ms (target: 50)")


if __name__ == "__main__":
    main()
