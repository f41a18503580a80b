"""AutoStrategy's plan for Llama 3 8B on 64 made-up GPUs. Its times are SIMULATED.

    python -m benchmarks.large_plans [--grid] [--hosts 8] [--rows 64] [--words 128256]

The targets: a plan in 20 s, from the built graph to every device's program, that is predicted to
be no slower than the best of a grid of fixed layouts. `--grid` plans each of those in full, which
takes some minutes. No weight is ever made.
"""

import argparse
import time

import numpy as np

import dataflow as df
from dataflow.core.device_names import DeviceName
from dataflow.lowering.request import Request
from dataflow.lowering.segment import BoundaryPolicy
from dataflow.lowering.segment_cache import SegmentCache
from placement.pipeline import Options, make_plan
from placement.strategies.combined import Combined, Layout
from placement.topology import Device, Link, Rates, Topology
from workers.planning.topology import linked

WORDS, WIDTH, HIDDEN, DEPTH, KEY_HEADS = 128_256, 4096, 14_336, 128, 8
PER_HOST = 8
# About an A100 of 80 GB on PCIe 4, in bfloat16. Tensors pass between GPUs through their host.
GPU = Rates(150e12, 75e12, 10e12, 1.5e12, 10e-6, 20e-6, staging_bytes_per_second=24e9)


def cluster(hosts, gigabits, gibibytes):
    names = (DeviceName(host, "GPU", index) for host in range(hosts) for index in range(PER_HOST))
    devices = tuple(
        Device(x, host=f"host{x.task}", memory=gibibytes << 30, uses_host_memory=False, rates=GPU)
        for x in names
    )
    network = Link(latency=50e-6, bytes_per_second=gigabits * 1e9 / 8, handling_seconds=25e-6)
    return linked(Topology(devices), dict.fromkeys(range(1, hosts), network))


def llama(layers, rows, tokens, words=WORDS):
    """An Adam step's fetches and feeds."""

    def weights(*shape):
        return df.Variable(df.random_normal(shape, stddev=0.02))

    def dense(x, width):
        return df.layers.Dense(width, use_bias=False)(x)

    def norm(x):
        return df.nn.rms_normalization(x, weights(WIDTH))

    def heads(x):
        return df.reshape(x, [-1, tokens, x.shape.as_list()[-1] // DEPTH, DEPTH])

    def rotated(x):
        first, second = df.split(x, 2, -1)
        return df.concat([first * cos - second * sin, second * cos + first * sin], -1)

    angles = np.arange(tokens)[:, None, None] * 5e5 ** -np.linspace(0, 1, DEPTH // 2, False)
    cos, sin = (df.constant(turn(angles), df.float32) for turn in (np.cos, np.sin))
    inputs, labels = (df.placeholder(df.int32, [None, tokens]) for _ in range(2))
    x = df.gather(weights(words, WIDTH), inputs)
    for _ in range(layers):
        y = norm(x)
        query, key, value = (heads(dense(y, n)) for n in (WIDTH, *[KEY_HEADS * DEPTH] * 2))
        attended = df.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
        y = norm(x := x + dense(df.reshape(attended, [-1, tokens, WIDTH]), WIDTH))
        x += dense(df.nn.silu(dense(y, HIDDEN)) * dense(y, HIDDEN), WIDTH)
    logits = dense(norm(x), words)
    losses = df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    loss, batch = df.reduce_mean(losses), np.zeros((rows, tokens), np.int32)
    return [loss, df.train.AdamOptimizer().minimize(loss)], {inputs: batch, labels: batch}


def planned(step, topology, strategy):
    """The plan, lowered as a Session would, and the CPU time until its prediction is known."""
    start, graph = time.process_time(), df.get_default_graph()
    cache = SegmentCache(graph, BoundaryPolicy(on_workers=True, shortens=True))
    computation = Request(graph, *step).start(cache).segment.computation
    plan = make_plan(computation, topology, Options(strategy, precision="bfloat16"))
    assert plan.predicted_seconds > 0
    return plan, time.process_time() - start


def grid(count, rows):
    """The usual layouts: FSDP, FSDP with tensor parallelism, and pipelines of those."""
    for stages, lanes in ((1, 1), (1, 2), (1, 8), (2, 1), (4, 1), (4, 2), (8, 1), (16, 1)):
        groups, spare = divmod(count, stages * lanes)
        if spare:
            continue
        microbatches = min(-(-rows // groups), 4 * stages) if stages > 1 else 1
        # One stage cannot hold it all. Many would gather each weight for each micro-batch.
        for shards in [True] * (stages * lanes <= 4 or stages == 1) + [False] * (stages > 1):
            yield Layout(groups, stages, lanes, microbatches, shards)


def report(name, plan, seconds):
    programs = plan._schedule.programs
    peak, steps = max(x.nbytes for x in programs) / 2**30, sum(len(x.steps) for x in programs)
    figures = f"{plan.predicted_seconds:11.2f}{peak:10.1f}{steps:12,}{seconds:12.1f}"
    print(f"{name:72}{figures}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", action="store_true", help="plan the fixed layouts too")
    defaults = {"hosts": 8, "layers": 32, "rows": 64, "tokens": 4096, "gigabits": 400, "gib": 80}
    for name, default in (defaults | {"words": WORDS}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    topology = cluster(given.hosts, given.gigabits, given.gib)
    step = llama(given.layers, given.rows, given.tokens, given.words)
    print(f"{'SIMULATED':72}{'step, s':>11}{'GiB':>10}{'steps':>12}{'planning, s':>12}")
    plan, seconds = planned(step, topology, df.distribute.AutoStrategy())
    chosen = next(rival.name for rival in plan._decided.rivals if rival.chosen)
    report(f"AutoStrategy: {chosen}", plan, seconds)
    predicted, note, fixed = plan.predicted_seconds, plan._decided.notes[0], []
    for layout in grid(len(topology.devices), given.rows) if given.grid else ():
        del plan
        try:
            plan, seconds = planned(step, topology, Combined(layout))
            report(str(layout), plan, seconds)
            fixed.append(plan.predicted_seconds)
        except df.errors.ResourceExhaustedError:
            plan = print(f"{layout!s:72}   does not fit")
    print(f"\n{note}")
    if fixed:
        print(f"\nAutoStrategy's step takes {predicted / min(fixed):.2f} times the grid's best.")


if __name__ == "__main__":
    main()
