"""One Adam step on two one-core devices, beside PyTorch DDP on the same cores.

    make bench

The systems take turns, from the same weights and data, and their losses must agree. A figure is the
best of the rounds' median steps. Ours is the whole `sess.run`, feeds and fetched loss included.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
from workloads import STEPS, WARM_UP, WORKLOADS, Workload

import dataflow as df


def ours(workload: Workload, driver: str | None) -> dict[str, list[float]]:
    with df.Graph().as_default() as graph:
        x = images = df.placeholder(df.float32, [None, 28, 28, 1])
        labels = df.placeholder(df.int64, [None])
        for weights, bias in workload.parameters():
            w, b = df.Variable(weights), df.Variable(bias)
            if weights.ndim == 4:
                x = df.nn.max_pool(df.nn.relu(df.nn.conv2d(x, w, 1, "SAME") + b), 2, 2, "VALID")
            else:
                logits = df.reshape(x, [-1, len(weights)]) @ w + b
                x = df.nn.relu(logits)
        loss = df.reduce_mean(
            df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        )
        fetches = [loss, df.train.AdamOptimizer(1e-3).minimize(loss)]

    devices = [df.LogicalDevice("CPU", driver=driver, cores=1)] * 2
    batches, losses, seconds = workload.batches(), [], []
    with df.Session(
        devices=devices, strategy=df.distribute.MirroredStrategy(), graph=graph
    ) as session:
        for step in range(WARM_UP + STEPS):
            feeds = dict(zip((images, labels), batches[step % len(batches)], strict=True))
            start = time.perf_counter()
            losses.append(session.run(fetches, feeds)[0])
            seconds.append(time.perf_counter() - start)
    return {"losses": losses, "seconds": seconds}


def pytorch(name: str, python: str) -> dict[str, list[float]]:
    command = [python, str(Path(__file__).with_name("torch_step.py")), name]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--peers", required=True, metavar="PYTHON", help="a Python with PyTorch")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--driver", help="an OpenCL driver for the CPU, such as pocl or intel")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    print(f"{'workload':10}{'ours, ms':>10}{'PyTorch, ms':>13}{'our speed':>11}")
    for name in options.workloads:
        medians = []
        for _ in range(options.rounds):
            runs = ours(WORKLOADS[name], options.driver), pytorch(name, options.peers)
            # The two Adams add epsilon at different points, so the losses part slowly.
            np.testing.assert_allclose(*(run["losses"][:5] for run in runs), rtol=5e-3)
            medians.append([statistics.median(run["seconds"][WARM_UP:]) for run in runs])
        mine, theirs = np.min(medians, axis=0) * 1e3
        print(f"{name:10}{mine:10.2f}{theirs:13.2f}{theirs / mine:10.2f}×", flush=True)


if __name__ == "__main__":
    main()
