"""The time that a tensor takes between two hosts, by ZeroMQ and by Ray's object store.

python -m benchmarks.cluster              builds two hosts in network namespaces (needs root)
python -m benchmarks.cluster --address A  uses a cluster that is running
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import dataflow as df

SIZES = {"4 bytes": 1, "1 MiB": 1 << 18, "16 MiB": 1 << 22}
TRANSPORTS = "auto", "ray"
HOPS, ROUNDS, REPEATS = 4, 5, 3


def hops(elements):
    """A chain of additions, on the two hosts in turn, and one element of the result."""
    with df.device("/task:0"):
        x = df.Variable(df.ones([elements]))
    for hop in range(1, HOPS + 1):
        with df.device(f"/task:{hop % 2}"):
            x = x + x
    with df.device("/task:0"):
        return df.reduce_max(x)


def seconds(session, fetch):
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        session.run(fetch)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(address):
    devices = [df.LogicalDevice("CPU", host=task, cores=1) for task in (0, 1)]
    sessions = [
        df.Session(devices=devices, address=address, transport=transport, deterministic=True)
        for transport in TRANSPORTS
    ]
    print("A hop, with the addition that follows it")
    print(f"{'':8}{'ZeroMQ':>12}{'object store':>15}{'ratio':>8}")
    for name, elements in SIZES.items():
        fetch = hops(elements)
        rounds = [[seconds(session, fetch) for session in sessions] for _ in range(ROUNDS)]
        direct, store = (min(column) / HOPS * 1e3 for column in zip(*rounds, strict=True))
        print(f"{name:8}{direct:9.2f} ms{store:12.2f} ms{direct / store:8.2f}")
    for session in sessions:
        session.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address")
    if address := parser.parse_args().address:
        return measure(address)
    from tests.cluster.hosts import Cluster, why_not

    if reason := why_not():
        return reason
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        head = cluster.add("head")
        cluster.add("second")
        done = head.run(sys.executable, "-m", "benchmarks.cluster", "--address", cluster.address)
        print(done.stdout + done.stderr, end="")
    return None


if __name__ == "__main__":
    sys.exit(main())
