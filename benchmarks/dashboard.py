"""What the dashboard costs. It needs the `dev` extra, and Chromium on PATH.

opening    the time until each view of a 10,000-op plan is on screen; the target is 3 s
recording  a step of the `cnn` workload with and without a logdir; the target is under 3% more
growth     the log and the page's memory over a million steps, whose values are made up
report     the size of the report on 16 mirrored steps of DistilBERT; the target is under 10 MB
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, expect, sync_playwright
from tensorboardX.proto.summary_pb2 import Summary

import dataflow as df
from benchmarks.training.on_dataflow import model as training
from benchmarks.training.workloads import WORKLOADS
from placement.dashboard.reader import Logs
from placement.dashboard.records import Timing
from placement.dashboard.report import report as as_report
from placement.dashboard.writer import LogWriter, checked_folder

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
VIEWS = {"overview": ".findings", "graph": ".box", "timeline": ".span", "ops": ".rows"}
OPS, WARM_UP, STEPS = 10_000, 100, 800


@contextmanager
def browsing(logdir: Path) -> Iterator[tuple[Page, str]]:
    """A blank page, and the address of a new server."""
    command = [sys.executable, "-m", "workers.cli", "dashboard", str(logdir), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(x for x in server.stdout.readline().split() if x.startswith("http"))
            with sync_playwright() as playwright:
                path = shutil.which("chromium")
                yield playwright.chromium.launch(executable_path=path, args=OFFLINE).new_page(), url
        finally:
            server.kill()


def layers() -> df.Operation:
    """Training, with a scope for each layer."""
    x = df.ones([8, 16])
    for _ in range(OPS // 38):
        with df.name_scope("layer"):
            x = df.tanh(x @ df.Variable(df.ones([16, 16])))
    return df.train.AdamOptimizer().minimize(df.reduce_sum(x))


def tangle() -> df.Tensor:
    """No scopes, and each op reads any earlier one."""
    rng, values = np.random.default_rng(0), [df.Variable(df.ones([64]))]
    for _ in range(OPS):
        values.append(values[-1] + values[rng.integers(len(values))])
    return values[-1]


def opening(folder: Path) -> None:
    for model in (layers, tangle):
        logdir = folder / model.__name__
        with df.Session(devices=2, graph=df.Graph(), logdir=logdir, deterministic=True) as sess:
            print(model.__name__, sess.plan(model()))
        for view, selector in VIEWS.items():
            with browsing(logdir) as (page, url):
                start = time.perf_counter()
                page.goto(f"{url}#view={view}")
                page.wait_for_selector(selector, state="attached")
                print(f"  {view:10}{time.perf_counter() - start:5.2f} s")


def recording(folder: Path) -> None:
    graph, (loss, step), feeds = training(WORKLOADS["cnn"])
    with graph.as_default():
        summary = df.summary.scalar("loss", loss)

    def timed(sess: df.Session, fetches: list[object], index: int) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        sess.run(fetches, feeds[index % len(feeds)])
        return time.perf_counter() - wall, time.process_time() - cpu

    # Taking turns at every step cancels the machine's drift. It also halves the steps over which
    # the recorder's periodic work is spread, so the means err on the high side.
    options = {"graph": graph, "devices": 2, "strategy": df.distribute.MirroredStrategy()}
    with df.Session(**options) as plain, df.Session(**options, logdir=folder) as recorded:
        rivals = (plain, [loss, step]), (recorded, [loss, step, summary])
        times = np.array([[timed(*x, index) for x in rivals] for index in range(WARM_UP + STEPS)])
    wall, cpu = times[WARM_UP:, :, 0] * 1e3, times[WARM_UP:, :, 1] * 1e3
    print(f"{'ms':24}{'plain':>8}{'recorded':>10}{'adds':>8}")
    for name, (a, b) in (("median step", np.median(wall, axis=0)), ("mean step", wall.mean(0))):
        print(f"{name:24}{a:8.2f}{b:10.2f}{b / a - 1:+8.1%}")
    print(f"{'CPU in the driver':24}{cpu[:, 0].mean():8.2f}{cpu[:, 1].mean():10.2f}")
    error = np.std(wall[:, 1] - wall[:, 0]) / np.sqrt(STEPS) / wall[:, 0].mean()
    print(f"The standard error of what the mean adds is {error:.1%}.")


def growth(folder: Path) -> None:
    with df.Session(graph=df.Graph(), deterministic=True) as sess:
        description = sess.plan(df.tanh(df.Variable(1.0))).to_json()
    log, rng = LogWriter(checked_folder(folder)), np.random.default_rng(0)
    plan = log.add_plan(description, "made up")
    print(f"{'steps':>9}{'journal':>12}{'event file':>12}{'page heap':>12}{'page nodes':>12}")
    with browsing(folder) as (page, url):
        page.goto(f"{url}#view=curves")
        tools = page.context.new_cdp_session(page)
        for step in range(1, 1_000_001):
            log.add_run(plan, 0.01)
            message = Summary(value=[{"tag": "loss", "simple_value": rng.random()}])
            log.add_summary(message.SerializeToString(), step, thin=True)
            if step % 25 == 0:
                log.add_timing(Timing(plan, step, 0.01, {0: [(0.001, 0.002)] * 100}))
            if step in (10_000, 100_000, 300_000, 1_000_000):
                log.flush()
                page.wait_for_timeout(3000)
                expect(page.locator(".scatterlayer .trace").first).to_be_attached(timeout=30_000)
                tools.send("HeapProfiler.collectGarbage")
                sizes = [next(folder.glob(x)).stat().st_size for x in ("*/*.jsonl", "events.*")]
                sizes.append(tools.send("Runtime.getHeapUsage")["usedSize"])
                nodes = tools.send("Memory.getDOMCounters")["nodes"]
                print(f"{step:9,}{''.join(f'{x / 1e6:9.2f} MB' for x in sizes)}{nodes:12,}")
    log.close()


def report(folder: Path) -> None:
    import torch

    from benchmarks.real_models.models import MODELS

    model = MODELS["distilbert"]
    network = model.network().train()
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4)

    @df.torch.function(devices=2, strategy=df.distribute.MirroredStrategy(), logdir=folder)
    def step(batch: dict[str, torch.Tensor]) -> None:
        with torch.autocast("cpu", torch.bfloat16):
            loss = network(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(16):
        step(model.batch())
    step.session.close()
    print(f"The report takes {len(as_report(Logs(folder)).encode()) / 1e6:.1f} MB.")


def main() -> None:
    parts = {part.__name__: part for part in (opening, recording, growth, report)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=parts, help="all of them by default")
    chosen = parser.parse_args().part
    for name in [chosen] if chosen else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
