"""Compiles real models' kernels to NVIDIA, AMD and Intel machine code, with no GPU, and judges it.

    make gpu-compile
    make gpu-compile ARGS="--gpus nvidia intel --subjects problems"

The status is 1 if a function does not build, or is worse than bounds.py allows.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.gpu_compile import bounds, kernels
from benchmarks.gpu_compile.compilers import GPUS, BuildError
from benchmarks.gpu_compile.kernels import Function
from benchmarks.gpu_compile.listings import Usage


@dataclass(frozen=True)
class Verdict:
    function: str
    use: str
    kind: str
    usage: Usage | None
    faults: tuple[str, ...]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--tools", type=Path, default=Path("build/gpu-tools"), help="where the compilers are")
    add("--gpus", nargs="+", choices=GPUS, default=list(GPUS))
    add("--subjects", nargs="+", choices=kernels.SUBJECTS, default=kernels.SUBJECTS)
    add("--jobs", type=int, default=os.cpu_count())
    add("--output", type=Path, default=Path("build/gpu-compile"), help="a folder for the results")
    options = parser.parse_args(argv)
    if options.jobs < 1:
        parser.error("--jobs is at least 1")
    if not options.tools.is_dir():
        parser.error(f"{options.tools} does not exist; `make gpu-compile` puts the compilers there")
    return options


def judged(name: str, options: argparse.Namespace, function: Function) -> Verdict:
    """The source of a function with a fault is kept."""
    gpu, source, usage = GPUS[name], function.source, None
    try:
        usage = gpu.compile(function, options.tools.resolve())
        faults = tuple(bounds.faults(name, gpu.target.local_memory, source, usage))
    except BuildError as error:
        faults = (f"it does not build: {error}",)
    if faults:
        file = options.output / f"{name}-{function.name}.cl"
        file.write_text(source)
        print(f"FAILED {file} ({function.use}): {'; '.join(faults)}", flush=True)
    return Verdict(function.name, function.use, bounds.kind_of(source), usage, faults)


def table(verdicts: Sequence[Verdict]) -> Iterator[str]:
    """The worst of each kind."""
    kinds = defaultdict(list)
    for verdict in filter(lambda x: x.usage, verdicts):
        kinds[verdict.kind].append(verdict.usage)
    line = "  {:14}{:>10}{:>11}{:>7}{:>8}{:>14}{:>15}".format
    yield line("", "functions", "registers", "stack", "spills", "local memory", "multiply-adds")
    for kind, each in sorted(kinds.items()):
        sizes = zip(*((x.registers, x.stack, x.spills, x.local_memory) for x in each), strict=True)
        shares = sorted(x.multiply_adds for x in each)
        spread = "" if kind == bounds.OTHER else f"{shares[0]:.0%} to {shares[-1]:.0%}"
        yield line(kind, len(each), *map(max, sizes), spread).rstrip()


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    options.output.mkdir(parents=True, exist_ok=True)
    plans = [kernels.planned(subject) for subject in options.subjects]
    built = failed = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for name in options.gpus:
            gpu = GPUS[name]
            functions = list(kernels.functions(plans, gpu.target))
            print(f"{gpu.model} ({gpu.architecture}): {len(functions)} functions", flush=True)
            verdicts = list(pool.map(partial(judged, name, options), functions))
            text = msgspec.json.format(msgspec.json.encode(verdicts))
            (options.output / f"{name}.json").write_bytes(text)
            print(*table(verdicts), sep="\n", flush=True)
            built, failed = built + len(verdicts), failed + sum(bool(x.faults) for x in verdicts)
    print(f"{failed} of {built} failed. Each function's figures are in {options.output}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
