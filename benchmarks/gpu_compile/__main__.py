"""Compiles real models' kernels to NVIDIA, AMD and Intel machine code, with no GPU, and judges it.

    make gpu-compile
    make gpu-compile ARGS="--gpus sm_90 arc --subjects problems gpt2-bfloat16"
    make gpu-compile ARGS="--sample 2"

The status is 1 if a function does not build, or is worse than bounds.py allows.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.gpu_compile import bounds, kernels, steps
from benchmarks.gpu_compile.compilers import GPUS, BuildError, Gpu
from benchmarks.gpu_compile.kernels import Function
from benchmarks.gpu_compile.listings import Usage
from placement.fusion.kernel import Kernel


@dataclass(frozen=True)
class Verdict:
    function: str
    use: str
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
    add("--sample", type=int, help="only a model's heaviest few contractions of each kind")
    add("--counts", action="store_true", help="count whole steps too, as a whole run does")
    add("--jobs", type=int, default=os.cpu_count())
    add("--output", type=Path, default=Path("build/gpu-compile"), help="a folder for the results")
    options = parser.parse_args(argv)
    if options.jobs < 1 or (options.sample is not None and options.sample < 1):
        parser.error("--jobs and --sample are at least 1")
    if not options.tools.is_dir():
        parser.error(f"{options.tools} does not exist; `make gpu-compile` puts the compilers there")
    return options


def judged(name: str, options: argparse.Namespace, function: Function) -> Verdict:
    """The source of a function with a fault is kept."""
    gpu, source, usage = GPUS[name], function.source, None
    try:
        usage = gpu.compile(function, options.tools.resolve())
        faults = tuple(bounds.faults(gpu, function, usage))
    except BuildError as error:
        faults = (f"it does not build: {error}",)
    if faults:
        file = options.output / f"{name}-{function.name}.cl"
        file.write_text(source)
        print(f"FAILED {file} ({function.use}): {'; '.join(faults)}", flush=True)
    return Verdict(function.name, function.use, usage, faults)


def summary(subject: str, gpu: Gpu, verdicts: Mapping[Function, Verdict]) -> Iterator[str]:
    usages = {function: x.usage for function, x in verdicts.items() if x.usage}
    tiled = [usage for function, usage in usages.items() if function.is_contraction]
    yield (
        f"  {subject}: {len(verdicts)} functions, {len(tiled)} of them tiled, with up to "
        f"{max((x.registers for x in tiled), default=0)} registers; "
        f"{sum(bool(x.stack or x.spills) for x in tiled)} spill or use the stack"
    )
    for function, x in usages.items() if subject == "problems" else ():
        if bounds.is_problem(function):
            yield (
                f"    {function.use:38}{x.registers:4} registers,{x.local_memory:6} bytes local,"
                f"{gpu.resident(function, x):3} resident,{x.multiply_adds:5.0%} multiply-adds"
            )
    for name, count in sum((Counter(x.matrix_instructions) for x in tiled), Counter()).items():
        yield f"    {name} x {count}"


def sampled(plan: Counter[Kernel], count: int | None) -> Counter[Kernel]:
    """Of each kind of contraction, the kernels that do the most arithmetic."""
    if count is None:
        return plan
    kinds: dict[str, list[Kernel]] = {}
    for kernel in sorted(filter(kernels.flops, plan), key=lambda x: -plan[x] * kernels.flops(x)):
        kinds.setdefault(kernels.main_step(kernel).primitive.kind, []).append(kernel)
    return Counter({x: plan[x] for heaviest in kinds.values() for x in heaviest[:count]})


def run_on(name: str, plans: Mapping[str, Counter[Kernel]], options: argparse.Namespace) -> int:
    """Gives the number of faults."""
    gpu, verdicts, missed = GPUS[name], dict[str, Verdict](), 0
    print(f"{gpu.model} ({gpu.architecture})", flush=True)
    for subject, plan in plans.items():
        arithmetic = kernels.functions(plan, gpu.target)
        new = [function for function in arithmetic if function.name not in verdicts]
        with ThreadPoolExecutor(options.jobs) as pool:
            verdicts |= {x.function: x for x in pool.map(partial(judged, name, options), new)}
        print(*summary(subject, gpu, {x: verdicts[x.name] for x in arithmetic}), sep="\n")
        if subject.endswith("bfloat16"):
            share = bounds.matrix_share(arithmetic, {n: x.usage for n, x in verdicts.items()})
            missed += (is_short := share < bounds.MATRIX_SHARE)
            print(f"    {'FAILED: ' * is_short}{share:.1%} of arithmetic on matrix instructions")
        sys.stdout.flush()
    text = msgspec.json.format(msgspec.json.encode(list(verdicts.values())))
    (options.output / f"{name}.json").write_bytes(text)
    return missed + sum(bool(x.faults) for x in verdicts.values())


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    options.output.mkdir(parents=True, exist_ok=True)
    plans = {
        subject: sampled(
            kernels.planned(subject), None if subject == "problems" else options.sample
        )
        for subject in options.subjects
    }
    failed = sum(run_on(name, plans, options) for name in options.gpus)
    is_whole = not options.sample and options.subjects == kernels.SUBJECTS
    for count in steps.counts() if is_whole or options.counts else ():
        failed += (is_over := count.value > count.target)
        print(f"{'FAILED: ' * is_over}{count.measure}: {count.value}, of {count.target} allowed")
    print(f"{failed} failed. Each function's figures are in {options.output}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
