"""One Adam step on two one-core devices, beside PyTorch, TensorFlow and JAX on the same cores.

    make bench ARGS="--workloads cnn wide --systems pocl tensorflow --measures steps"

The systems take turns, from the same weights and data, and their losses must agree. A figure is the
best of the rounds' median steps. A lead is our speed as a multiple of the fastest peer's.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks.training import measures, report, systems
from benchmarks.training.on_dataflow import Ours
from benchmarks.training.systems import OURS, PEERS, PLAIN, System
from benchmarks.training.workloads import WORKLOADS

MEASURES = ("steps", "memory", "scaling", "first-step")
# Their speed depends most on how many zeros the data leave, so they are timed densely too.
MOSTLY_SKIPPED = ("wide", "wide-odd")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--peers", default=".venv-peers/bin/python", metavar="PYTHON", help="where they are")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--systems", nargs="+", choices=OURS + PEERS + PLAIN, default=list(OURS + PEERS))
    add("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    add("--rounds", type=int, default=5)
    add("--turn", type=float, default=0.3, metavar="SECONDS", help="a system's share of a round")
    add("--output", type=Path, default=Path("build/bench"), help="a folder for the JSON and chart")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds is at least 1")
    if len(systems.cores()) < 2:
        parser.error("two cores are needed")
    if set(options.systems) - set(OURS) and not Path(options.peers).exists():
        parser.error(f"{options.peers} does not exist; `make bench` installs the peers there")
    options.drivers = [name for name in options.systems if name in OURS]
    options.large = [name for name in options.workloads if name in ("wide", "cnn")]
    return options


def main() -> None:
    options = parse()
    os.sched_setaffinity(0, systems.cores()[:2])
    found: dict[str, Any] = {"format": 1, **{name: {} for name in options.measures}}
    # What has been measured is on disk, should the rest fail or be interrupted.
    for line in chain(beside_peers(options, found), alone(options, found)):
        print(line, flush=True)
        report.save(found, options.output)
    print(f"Written to {options.output}")


def beside_peers(options: argparse.Namespace, found: dict[str, Any]) -> Iterator[str]:
    """Adds to `found`, and gives a line for each figure."""
    weighs = "memory" in found and options.drivers and "pytorch" in options.systems
    wanted = options.systems if "steps" in found else ["pytorch"] * bool(weighs)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        python = os.path.abspath(options.peers)
        running = {
            name: stack.enter_context(closing(systems.start(name, python, Path(folder))))
            for name in wanted
        }
        if "steps" in found:
            yield from steps(options, running, found)
        for name in options.large if weighs else ():
            peaks = measures.peak_bytes(options.drivers[0], running["pytorch"], name)
            found["memory"][name] = peaks
            ours, theirs = (nbytes / 2**20 for nbytes in peaks.values())
            yield f"Peak tensors of a replica of {name}: {ours:.1f} MiB; PyTorch, {theirs:.1f} MiB"


def steps(
    options: argparse.Namespace, running: dict[str, System], found: dict[str, Any]
) -> Iterator[str]:
    yield report.heading(list(running))
    notes, found["without_skip_zeros"] = [], {}
    for name in options.workloads:
        with ExitStack() as stack:
            dense = {
                f"{driver}, dense": stack.enter_context(closing(Ours(driver, without="skip_zeros")))
                for driver in (options.drivers[:1] if name in MOSTLY_SKIPPED else ())
            }
            seconds = measures.step_seconds(running | dense, name, options.rounds, options.turn)
        for driver, label in zip(options.drivers, dense, strict=False):
            own = found["without_skip_zeros"][name] = {driver: seconds.pop(label)}
            notes.append(report.dense_row(name, driver, seconds | own))
        found["steps"][name] = seconds
        found["mean_leads"] = report.mean_leads(found["steps"])
        yield report.row(name, seconds)
    for driver, lead in found["mean_leads"].items():
        yield f"Geometric mean of the leads on {driver}: {lead:.2f}×"
    yield from notes


def alone(options: argparse.Namespace, found: dict[str, Any]) -> Iterator[str]:
    drivers, large = options.drivers, options.large
    if "scaling" in found and drivers and large:
        found["scaling"] = measures.scaling(drivers[0], large, options.rounds, options.turn)
        for name, share in found["scaling"].items():
            yield f"Two devices on {name} ({drivers[0]}): {share:.0%} of two separate processes"
    for driver in drivers if "first-step" in found and "cnn" in large else ():
        first = found["first-step"][driver] = measures.first_step(driver, "cnn")
        yield f"First cnn step on {driver}: {first['cold']:.1f} s cold, {first['warm']:.2f} s warm"


if __name__ == "__main__":
    main()
