"""One Adam step of real models, beside PyTorch in one process on the same two cores.

    python -m benchmarks.real_models --models gpt2 lstm --precisions float32
    python -m benchmarks.real_models --systems eager compiled one    # with torch.compile

`one` is one device of two cores, and `two` is two mirrored devices of one core. The systems take
turns, from the same weights and data, and their losses must agree: in bfloat16, none may be further
from float32's than the first system's are. A figure is the best of the rounds' median steps. The
lead is the speed of `one` as a multiple of the faster PyTorch's.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from benchmarks.real_models.models import MAIN, MODELS
from benchmarks.real_models.steps import OURS, PEERS, PRECISIONS
from benchmarks.training import measures, systems
from benchmarks.training.trainers import Processes

TARGETS = "Targets: a mean lead of 2×, none under 1.25×, and two ÷ one at most 1.15"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    # Without the instructions, PyTorch's bfloat16 is too slow to be a peer.
    native = PRECISIONS if torch.cpu._is_avx512_bf16_supported() else PRECISIONS[:1]
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MAIN))
    add("--precisions", nargs="+", choices=PRECISIONS, default=list(native))
    add("--systems", nargs="+", choices=PEERS + OURS, default=["eager", *OURS])
    add("--driver", choices=systems.OURS, default="pocl")
    add("--rounds", type=int, default=3)
    add("--turn", type=float, default=1.0, metavar="SECONDS", help="a system's share of a round")
    add("--output", type=Path, default=Path("build/bench/real_models.json"))
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds is at least 1")
    if len(systems.cores()) < 2:
        parser.error("two cores are needed")
    return options


def ratios(seconds: Mapping[str, float]) -> dict[str, float]:
    peers, found = [seconds[name] for name in PEERS if name in seconds], {}
    if "one" in seconds and peers:
        found["lead"] = min(peers) / seconds["one"]
    if "one" in seconds and "two" in seconds:
        found["two ÷ one"] = seconds["two"] / seconds["one"]
    return found


def line(label: str, cells: list[str]) -> None:
    print(f"{label:22}", *(f"{cell:>11}" for cell in cells), flush=True)


def main() -> None:
    options, found = parse(), {}
    os.sched_setaffinity(0, systems.cores()[:2])
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        running = {
            name: stack.enter_context(
                closing(Processes(sys.executable, "real_models.steps", [[name, options.driver]]))
            )
            for name in options.systems
        }
        line("ms a step", [*running, *ratios(dict.fromkeys(running, 1))])
        for precision in options.precisions:
            rows = []
            for model in options.models:
                workload, exact = f"{model} {precision}", None
                if precision != "float32" and len(running) > 1:
                    first = running[options.systems[0]]
                    exact = first.run(f"{model} float32", measures.CHECKED_STEPS).losses
                seconds = measures.step_seconds(
                    running, workload, options.rounds, options.turn, exact
                )
                found[workload] = seconds
                options.output.write_text(json.dumps(found, indent=2) + "\n")
                rows.append(ratios(seconds))
                times = [f"{x * 1e3:.0f}" for x in seconds.values()]
                line(workload, times + [f"{x:.2f}×" for x in rows[-1].values()])
            means = [statistics.geometric_mean(row[name] for row in rows) for name in rows[0]]
            line("Geometric mean", [""] * len(running) + [f"{x:.2f}×" for x in means])
    print(TARGETS)


if __name__ == "__main__":
    main()
