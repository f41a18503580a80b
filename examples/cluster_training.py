"""Trains on a laptop or on a Ray cluster, and outlives the workers that it runs on.

    python examples/cluster_training.py                      two devices of this machine
    python examples/cluster_training.py --address HEAD:6379  two devices of a cluster

Kill one of the workers that it lists, and no step is lost. Stop the script itself, and the same
command carries on from the last checkpoint.
"""

import argparse
from pathlib import Path

import numpy as np

import dataflow as df

FEATURES, HIDDEN, CLASSES, BATCH = 32, 128, 10, 256
CENTRES = np.random.default_rng(0).normal(0, 0.6, (CLASSES, FEATURES))


def batch(step):
    """Points around ten centres. They depend on the step alone, so a resumed run misses none."""
    rng = np.random.default_rng([1, step])
    labels = rng.integers(CLASSES, size=BATCH)
    return CENTRES[labels] + rng.normal(size=(BATCH, FEATURES)), labels


def dense(x, width, name):
    with df.name_scope(name):
        w = df.Variable(df.truncated_normal([x.shape[-1], width], stddev=0.1), name="w")
        return x @ w + df.Variable(df.zeros([width]), name="b")


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", help="the cluster's head, unless RAY_ADDRESS names it")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=200)
    parser.add_argument("--output", type=Path, default=Path("runs/cluster"))
    arguments = parser.parse_args(words)

    df.set_random_seed(0)
    x, y = df.placeholder(df.float32, [None, FEATURES]), df.placeholder(df.int64, [None])
    logits = dense(df.nn.relu(dense(x, HIDDEN, "hidden")), CLASSES, "output")
    loss = df.reduce_mean(df.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits))
    steps_done = df.train.get_or_create_global_step()
    update = df.train.AdamOptimizer(1e-3).minimize(loss, steps_done)
    saver = df.train.Saver()

    with df.Session(
        devices=arguments.devices,
        strategy=df.distribute.MirroredStrategy(),
        address=arguments.address,
        logdir=arguments.output,
    ) as session:
        for device in session.devices:
            print(f"{device.name} on {device.host}: {device.driver}, pid {device.pid}", flush=True)
        if path := df.train.latest_checkpoint(arguments.output):
            saver.restore(session, path)
            print(f"Resumed from {path}")
        for step in range(int(session.run(steps_done)) + 1, arguments.steps + 1):
            points, labels = batch(step)
            value, _ = session.run([loss, update], {x: points, y: labels})
            if step % arguments.save_every == 0 or step == arguments.steps:
                saver.save(session, arguments.output / "model", global_step=step)
                print(f"step {step}: loss {value:.4f}", flush=True)


if __name__ == "__main__":
    main()
