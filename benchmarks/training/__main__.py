"""One Adam step on two one-core devices, beside PyTorch, TensorFlow and JAX on the same cores.

    make bench ARGS="--workloads cnn wide --systems pocl tensorflow --measures steps"

The systems take turns, from the same weights and data, and their losses must agree. A figure is the
best of the rounds' median steps. A lead is our speed as a multiple of the fastest peer's.
"""

import argparse
import json
import os
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from benchmarks.training import measures, report, systems
from benchmarks.training.systems import OURS, PEERS, PLAIN
from benchmarks.training.workloads import WORKLOADS

MEASURES = ("steps", "memory", "scaling", "first-step")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--peers", default=".venv-peers/bin/python", metavar="PYTHON", help="where they are")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--systems", nargs="+", choices=OURS + PEERS + PLAIN, default=list(OURS + PEERS))
    add("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    add("--rounds", type=int, default=3)
    add("--turn", type=float, default=0.6, metavar="SECONDS", help="a system's share of a round")
    add("--output", type=Path, default=Path("build/bench"), help="a folder for the JSON and chart")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds is at least 1")
    if len(systems.cores()) < 2:
        parser.error("two cores are needed")
    if set(options.systems) - set(OURS) and not Path(options.peers).exists():
        parser.error(f"{options.peers} does not exist; `make bench` installs the peers there")
    return options


def main() -> None:
    options = parse()
    os.sched_setaffinity(0, systems.cores()[:2])
    timing = options.rounds, options.turn
    drivers = [name for name in options.systems if name in OURS]
    large = [name for name in options.workloads if name in ("wide", "cnn")]
    found: dict[str, Any] = {"format": 1, **{name: {} for name in options.measures}}

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        python = os.path.abspath(options.peers)
        wanted = [
            name
            for name in options.systems
            if "steps" in found or ("memory" in found and name == "pytorch")
        ]
        running = {
            name: stack.enter_context(closing(systems.start(name, python, Path(folder))))
            for name in wanted
        }
        if "steps" in found:
            print(report.heading(wanted))
            for name in options.workloads:
                found["steps"][name] = measures.step_seconds(running, name, *timing)
                print(report.row(name, found["steps"][name]), flush=True)
            found["mean_leads"] = report.mean_leads(found["steps"])
            for driver, lead in found["mean_leads"].items():
                print(f"Geometric mean of the leads on {driver}: {lead:.2f}×")
        for name in large if "memory" in found and drivers and "pytorch" in running else ():
            peaks = measures.peak_bytes(drivers[0], running["pytorch"], name)
            ours, theirs = (nbytes / 2**20 for nbytes in peaks.values())
            print(f"Peak tensors of a replica of {name}: {ours:.1f} MiB; PyTorch, {theirs:.1f} MiB")
            found["memory"][name] = peaks

    if "scaling" in found and drivers and large:
        found["scaling"] = measures.scaling(drivers[0], large, *timing)
        for name, share in found["scaling"].items():
            print(f"Two devices on {name} ({drivers[0]}): {share:.0%} of two separate processes")
    for driver in drivers if "first-step" in found and "cnn" in large else ():
        first = found["first-step"][driver] = measures.first_step(driver, "cnn")
        print(f"First cnn step on {driver}: {first['cold']:.1f} s cold, {first['warm']:.2f} s warm")

    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "training.json").write_text(json.dumps(found, indent=2) + "\n")
    if "steps" in found:
        report.draw(found["steps"], options.output / "training.png")
    print(f"Written to {options.output}")


if __name__ == "__main__":
    main()
