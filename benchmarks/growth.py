"""How time grows with a graph's size, and whether memory and the caches stop growing.

python benchmarks/growth.py time [--ops 100000] [--graphs chain wide ...] [--devices 1 2]
python benchmarks/growth.py memory [--sizes 1000] [--examples 300000]
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import dataflow as df

WIDTH = 16
# Every constant is another, so that no run finds its kernels' source already written.
RNG = np.random.default_rng(0)


def chain(x, ops):
    """No two neighbours merge."""
    for factor in RNG.uniform(0.5, 1, ops // 4).tolist():
        x = df.sin(x * factor) + x
    return x


def irregular(x, ops):
    """No stretch is like another, so no fused kernel could be used twice."""
    first = x
    steps = [df.sin, df.tanh, df.cos, lambda x: x + first, lambda x: x * RNG.uniform(0.5, 1.5)]
    for index in RNG.integers(len(steps), size=ops * 5 // 6):
        x = steps[index](x)
    return x


def layers(x, ops):
    """A kernel for every two ops."""
    weights = df.Variable(np.eye(WIDTH, dtype=np.float32)[::-1])
    for _ in range(ops // 2):
        x = df.tanh(x @ weights)
    return x


def gradient(x, ops):
    """Every value of the forward pass is needed again."""
    y = x
    for _ in range(ops // 3):
        y = df.sin(y)
    return df.gradients(y, x)


def wide(x, ops):
    return df.add_n([df.sin(x + number) for number in RNG.random(ops // 5).tolist()])


def variables(x, ops):
    """Each is written after the one before."""
    for _ in range(ops // 5):
        x = df.sin(df.Variable(np.zeros((4, WIDTH), np.float32)).assign_add(x))
    return x


def branches(x, ops):
    """A segment for every hundred ops."""
    for _ in range(ops // 100):
        y = df.sin(chain(x, 88))
        x = df.cond(df.reduce_sum(y) > 0, lambda y=y: y, lambda y=y: -y)
    return x


GRAPHS = {x.__name__: x for x in (chain, irregular, layers, gradient, wide, variables, branches)}


def processes(session):
    return [psutil.Process(pid) for pid in (os.getpid(), *(x.pid for x in session.devices))]


def cpu_seconds(session):
    return sum(sum(process.cpu_times()[:4]) for process in processes(session))


def timed(build, ops, devices):
    """The ops built, and all processes' seconds of CPU to build, plan and first run them."""
    with df.Graph().as_default() as graph, df.Session(devices=devices) as session:
        x = df.placeholder(df.float32, [4, WIDTH])
        marks, feeds = [cpu_seconds(session)], {x: np.ones((4, WIDTH))}
        fetches = build(x, ops)
        marks.append(cpu_seconds(session))
        session.plan(fetches, feeds)
        marks.append(cpu_seconds(session))
        assert np.isfinite(session.run(fetches, feeds)).all()
        return len(graph.get_operations()), np.diff([*marks, cpu_seconds(session)])


def compare_sizes(options):
    """A tenth of the size runs twice, so that compiling does not flatter the ratio."""
    print("graph     devices      ops  build   plan    run  CPU s wall s  times the last row's CPU")
    for name, devices in itertools.product(options.graphs, options.devices):
        last = None
        for ops in (options.ops // 10, options.ops // 10, options.ops):
            start = time.perf_counter()
            count, seconds = timed(GRAPHS[name], ops, devices)
            wall, total = time.perf_counter() - start, seconds.sum()
            figures = "".join(f"{x:7.1f}" for x in (*seconds, total, wall))
            ratio = f"{total / last:7.1f}" if ops == options.ops else ""
            print(f"{name:10}{devices:7}{count:9,}{figures}{ratio}", flush=True)
            last = total


def classifier():
    images, labels = df.placeholder(df.float32, [None, 8, 8, 1]), df.placeholder(df.int64, [None])
    filters, weights = (df.Variable(df.random_normal(x) / 9) for x in ([3, 3, 1, 8], [128, 10]))
    pooled = df.nn.max_pool(df.nn.relu(df.nn.conv2d(images, filters, 1, "SAME")), 2, 2, "SAME")
    logits = df.reshape(pooled, [-1, 128]) @ weights
    loss = df.losses.sparse_softmax_cross_entropy(labels, logits)
    fetches = [df.train.AdamOptimizer().minimize(loss), df.summary.scalar("loss", loss)]
    return fetches, lambda rows: {images: np.ones((rows, 8, 8, 1)), labels: np.arange(rows) % 10}


def watch_memory(options, folder):
    fetches, feeds = classifier()
    sizes = (np.random.default_rng(0).permutation(options.sizes) + 1).tolist()
    phases = {"batch sizes": sizes, "steps of 64": [64] * (options.examples // 64)}
    strategy = df.distribute.MirroredStrategy()
    print("                      MB: driver  workers   shared  kernels  run log   open files")
    with df.Session(
        devices=2, strategy=strategy, logdir=folder / "log", deterministic=True
    ) as session:
        for phase, batches in phases.items():
            for done, rows in enumerate(batches, 1):
                session.run(fetches, feeds(rows))
                if done % max(len(batches) // 5, 1) == 0:
                    driver, *workers = (x.memory_info() for x in processes(session))
                    held = [driver.rss, sum(x.rss for x in workers), driver.shared]
                    held += [bytes_under(folder / "cache"), bytes_under(folder / "log")]
                    files = sum(x.num_fds() for x in processes(session))
                    figures = "".join(f"{x / 1e6:9.1f}" for x in held)
                    print(f"{done:8,} {phase:14}{figures}{files:9}", flush=True)


def bytes_under(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--ops", type=int, default=10_000)
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--sizes", type=int, default=100)
    parser.add_argument("--examples", type=int, default=30_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DATAFLOW_CACHE_DIR"] = f"{folder}/cache"
        os.environ["POCL_CACHE_DIR"] = f"{folder}/cache/pocl"
        if options.what == "time":
            compare_sizes(options)
        else:
            watch_memory(options, Path(folder))


if __name__ == "__main__":
    main()
