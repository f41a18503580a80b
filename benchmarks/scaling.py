"""SIMULATED step time and efficiency of a mirrored step on 8 to 1,024 devices.

    python benchmarks/scaling.py [--no-real] [--most-planned DEVICES]

No such cluster is run. Each device is taken to be a 4 TFLOP/s GPU, four to a host, with a batch of
its own of a fixed size. Up to 64 devices the step is planned in full and simulated. Beyond that,
one device's simulated kernels are joined to the closed-form cost of each collective; that estimate
is printed beside the simulator's where both exist. Last, the simulator is checked against real
runs at the sizes that fit on this machine.
"""

import argparse
import os
import time
from itertools import pairwise

import numpy as np

import dataflow as df
from dataflow.core.device_names import DeviceName
from dataflow.lowering.request import Request
from placement.pipeline import Options, make_plan
from placement.schedule.program import Commit, Launch
from placement.schedule.trees import spanning_tree
from placement.sharding.all_reduce import Schemes
from placement.topology import DRIVER, Device, Link, Rates, Topology
from workers.planning.topology import linked

WIDTHS = (784, 1024, 1024, 1024, 10)
ROWS, PER_HOST, MOST_PLANNED = 4096, 4, 64
GPU = Rates(4e12, 2e12, 1e12, 200e9, launch_seconds=10e-6, drain_seconds=20e-6)


def model(rows):
    """The batch is made on the devices, as if each host read its own data."""
    seeds = df.placeholder(df.float32, [None, 1])
    hidden = df.sin(seeds * np.arange(WIDTHS[0], dtype=np.float32))
    for shape in pairwise(WIDTHS):
        weights = df.Variable(df.truncated_normal(shape, stddev=0.03, seed=0))
        hidden = df.nn.relu(hidden @ weights + df.Variable(df.zeros(shape[1:])))
    loss = df.reduce_mean(df.square(hidden - seeds))
    step = [loss, df.train.AdamOptimizer().minimize(loss)]
    return step, {seeds: np.linspace(0, 1, rows, dtype=np.float32)[:, None]}


def cluster(count, gigabits):
    names = (DeviceName(number // PER_HOST, "GPU", number % PER_HOST) for number in range(count))
    devices = tuple(
        Device(name, host=f"host{name.task}", uses_host_memory=False, rates=GPU) for name in names
    )
    network = Link(latency=50e-6, bytes_per_second=gigabits * 1e9 / 8, handling_seconds=25e-6)
    return linked(Topology(devices), dict.fromkeys(range(1, -(-count // PER_HOST)), network))


def planned(topology):
    with df.Graph().as_default() as graph:
        computation = Request(graph, *model(ROWS * len(topology.devices))).lower()
    start = time.process_time()
    plan = make_plan(computation, topology, Options(df.distribute.MirroredStrategy()))
    return plan, time.process_time() - start


def estimate(alone, topology):
    """Each weight's gradient is reduced once it is made and the network is free."""
    count, schemes = len(topology.devices), Schemes(topology)
    (program,), spans = alone._schedule.programs, alone._simulation.steps[0]
    shapes, free, handling = set(pairwise(WIDTHS)), 0.0, 0.0
    for step, span in zip(program.steps[: program.steps.index(Commit())], spans, strict=False):
        for value in step.outputs if isinstance(step, Launch) else ():
            if value.type.shape in shapes:
                _, cost = schemes.best(range(count), nbytes := value.type.nbytes)
                free = max(free, span.end) + cost.waiting + nbytes * cost.waiting_per_byte
                handling += cost.handling + nbytes * cost.handling_per_byte
        made = span.end
    # The order to start goes down one tree and the reports up it; so do the decision and the votes.
    trees = (spanning_tree(root, range(root + 1, count), topology) for root in (DRIVER, 0))
    agreeing = sum(2 * tree.seconds(topology) for tree in trees)
    return alone.predicted_seconds + handling + max(free - made, 0) + agreeing


def simulated(most_planned):
    alone, _ = planned(cluster(1, 10))
    print(f"SIMULATED. One device takes {alone.predicted_seconds * 1e3:.1f} ms for {ROWS} rows.")
    print("Gbit/s  devices  simulator ms  estimate ms  efficiency  planning s")
    for gigabits in (10, 100):
        for count in (8, 16, 32, 64, 128, 256, 512, 1024):
            topology = cluster(count, gigabits)
            seconds = estimated = estimate(alone, topology)
            full = planning = "-"
            if count <= most_planned:
                plan, spent = planned(topology)
                seconds = plan.predicted_seconds
                full, planning = f"{seconds * 1e3:.1f}", f"{spent:.1f}"
            efficiency = alone.predicted_seconds / seconds
            print(
                f"{gigabits:6}{count:9}{full:>14}{estimated * 1e3:13.1f}{efficiency:12.0%}"
                f"{planning:>12}"
            )


def real():
    print("\nREAL, on one-core devices here.\ndevices  simulator ms  measured ms")
    cores = len(os.sched_getaffinity(0))
    for count in (n for n in (1, 2, 4, 8) if n <= cores):
        with df.Graph().as_default():
            step, feeds = model(256 * count)
            devices = [df.LogicalDevice("CPU", cores=1)] * count
            with df.Session(devices=devices, strategy=df.distribute.MirroredStrategy()) as session:
                times = []
                for _ in range(20):
                    start = time.perf_counter()
                    session.run(step, feeds)
                    times.append(time.perf_counter() - start)
                predicted = session.plan(step, feeds).predicted_seconds
        print(f"{count:7}{predicted * 1e3:14.1f}{np.median(times) * 1e3:13.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-real", action="store_true", help="only simulate")
    parser.add_argument(
        "--most-planned", type=int, default=MOST_PLANNED, help="1024 takes two minutes"
    )
    arguments = parser.parse_args()
    simulated(arguments.most_planned)
    if not arguments.no_real:
        real()
