"""The script's own memory, to train, save, restore and recover a large state on two devices.

python benchmarks/state_memory.py [--gib 4] [--only graph]

The target is under 400 MiB more than an empty Session's. A PyTorch script also builds its weights,
a third of the state. Snapshots and values in transit lie in temporary files, outside any process,
and the most that those held is shown too. It needs Linux, and three times the state in memory.
"""

import argparse
import json
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import dataflow as df
from workers.driver.replay import journal

SIDE, ROWS, MIB, TARGET_MIB = 4096, 4, 2**20, 400
SPREAD = {"devices": 2, "strategy": df.distribute.ShardedStrategy(shares="even")}


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def watch_files(most):
    """The nameless files of this process, but for those that it shares with its workers."""
    while True:
        held = {"memory": 0, "disk": 0}
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                target = os.readlink(link)
                if target.endswith("(deleted)") and "memfd:dataflow (" not in target:
                    held["memory" if "memfd:" in target else "disk"] += link.stat().st_blocks / 2048
        most.update({where: max(most.get(where, 0), x) for where, x in held.items()})
        time.sleep(0.2)


def graph_script(layers):
    x = hidden = df.placeholder(df.float32, [None, SIDE])
    for _ in range(layers):
        hidden = df.tanh(hidden @ df.Variable(df.random_uniform([SIDE, SIDE], -0.02, 0.02)))
    loss = df.reduce_mean(df.square(hidden - x))
    fetches = loss, df.train.AdamOptimizer(1e-5).minimize(loss)
    session, saver = df.Session(**SPREAD), df.train.Saver()
    return (
        session,
        lambda: float(session.run(fetches, {x: np.ones((ROWS, SIDE), np.float32)})[0]),
        lambda path: saver.save(session, path),
        lambda path: saver.restore(session, path),
    )


def torch_script(layers):
    import torch

    linears = (torch.nn.Linear(SIDE, SIDE, bias=False) for _ in range(layers))
    model = torch.nn.Sequential(*(x for linear in linears for x in (linear, torch.nn.Tanh())))
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)

    @df.torch.function(**SPREAD)
    def step(x):
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step.session, lambda: step(torch.ones(ROWS, SIDE)).item(), step.save, step.restore


def empty(kind):
    if kind == "torch":
        import torch

        df.torch.function(lambda x: x + 1, **SPREAD)(torch.ones(ROWS))
    else:
        df.Session(**SPREAD).run(df.Variable(1.0) + 1)
    return {"peak": peak_mib()}


def whole(kind, layers):
    found = {"files": {}, "phases": {}}
    threading.Thread(target=watch_files, args=(found["files"],), daemon=True).start()

    @contextmanager
    def phase(name):
        began = time.perf_counter()
        yield
        found["phases"][name] = time.perf_counter() - began, peak_mib()

    warnings.filterwarnings("ignore", ".*No step was lost")
    session, step, save, restore = {"graph": graph_script, "torch": torch_script}[kind](layers)
    with tempfile.TemporaryDirectory() as folder:
        with phase("first step"):
            step()
        with phase("save"):
            path = save(Path(folder, "model"))
        with phase("snapshot and step"), snapshot_now():
            expected = [step()]
        with phase("kill, replay and step"):
            os.kill(session.devices[1].pid, signal.SIGKILL)
            expected.append(step())
        with phase("restore"):
            restore(path)
    with phase("two steps"):
        assert [step(), step()] == expected
    with phase("close"):
        session.close()
    return found | {"peak": peak_mib()}


@contextmanager
def snapshot_now():
    """By itself the first would come after minutes."""
    usual = journal._RUNS_PER_SNAPSHOT, journal._LEAST_SECONDS
    journal._RUNS_PER_SNAPSHOT = journal._LEAST_SECONDS = 0
    yield
    journal._RUNS_PER_SNAPSHOT, journal._LEAST_SECONDS = usual


def in_process(kind, layers):
    command = sys.executable, __file__, "--only", kind, "--layers", str(layers)
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--only", choices=["graph", "torch"])
    parser.add_argument("--layers", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.layers is not None:
        kind, layers = arguments.only, arguments.layers
        print(json.dumps(whole(kind, layers) if layers else empty(kind)))
        return
    layer = SIDE * SIDE * 4 / MIB
    layers = math.ceil(arguments.gib * 1024 / (3 * layer))
    for kind in [arguments.only] if arguments.only else ["graph", "torch"]:
        base, found = in_process(kind, 0)["peak"], in_process(kind, layers)
        own = layers * layer * (kind == "torch")
        print(
            f"{kind}: {3 * layers * layer:,.0f} MiB of state; an empty Session takes {base:.0f} MiB"
        )
        for name, (seconds, peak) in found["phases"].items():
            print(f"  {name:22} {seconds:6.1f} s, and the peak so far is {peak - base:+,.0f} MiB")
        extra = found["peak"] - base - own
        beside = f", besides its model's own {own:,.0f}" * bool(own)
        print(f"  The script took {extra:+,.0f} MiB{beside}. Target: {TARGET_MIB}.")
        print(
            "  Files held {memory:,.0f} MiB in memory, {disk:,.0f} on disk.".format(
                **found["files"]
            )
        )


if __name__ == "__main__":
    main()
