"""Where a real model's step spends its time: each kind of kernel, the costliest first.

python -m benchmarks.real_models.profile mobilenet [--precision bfloat16] [--system two]
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.real_models.models import MODELS
from benchmarks.real_models.steps import OURS, PRECISIONS, training_step
from placement.schedule.program import Launch


def described(step: Any) -> str:
    if not isinstance(step, Launch):
        return type(step).__name__
    kernel = step.kernel
    work = max(kernel.body, key=lambda x: flops(kernel, x))
    shapes = " ".join(str(kernel.type_of(x)) for x in work.operands[:2])
    return f"{type(work.primitive).__name__} {shapes} +{len(kernel.body) - 1}"


def flops(kernel: Any, instruction: Any) -> int:
    return instruction.primitive.flops(instruction.type, *map(kernel.type_of, instruction.operands))


def print_profile(session: Any, call: Callable[[], Any], steps: int = 3, rows: int = 40) -> None:
    """Times the first device's part of the last plan that `call` runs, by each step's least."""
    runner, schedules, samples = session._client.runner, [], []
    sampler = session._client.device_set.sampler

    def timed(plan: Any, feeds: Any, sizes: Any = ()) -> Any:
        schedules.append(plan._schedule)
        return runner.run(plan._schedule, feeds, sizes, timed=True)

    sampler.run = timed
    for _ in range(steps):
        call()
        samples.append(np.diff(runner.times()[0])[:, 0])
    del sampler.run
    kinds = defaultdict(list)
    for step, seconds in zip(schedules[-1].programs[0].steps, np.min(samples, 0), strict=True):
        kinds[described(step)].append((step, seconds))
    totals = {kind: sum(seconds for _, seconds in each) for kind, each in kinds.items()}
    print(f"{1e3 * sum(totals.values()):8.1f} ms in all\n      ms  count  GFLOP/s   GB/s")
    for kind in sorted(totals, key=totals.get, reverse=True)[:rows]:
        launches = [step for step, _ in kinds[kind] if isinstance(step, Launch)]
        work = sum(flops(x.kernel, y) for x in launches for y in x.kernel.body)
        moved = sum(y.type.nbytes for x in launches for y in x.inputs + x.outputs)
        rates = [amount / 1e9 / max(totals[kind], 1e-9) for amount in (work, moved)]
        op = launches[0].ops[0][-50:] if launches and launches[0].ops else ""
        cells = f"{1e3 * totals[kind]:8.1f}{len(kinds[kind]):7}{rates[0]:9.0f}{rates[1]:7.0f}"
        print(cells, kind, op, sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    parser.add_argument("--system", choices=OURS, default="one")
    parser.add_argument("--driver", default="pocl")
    parser.add_argument("--rows", type=int, default=40)
    x = parser.parse_args()
    step, (batch, *_) = training_step(MODELS[x.model], x.system, x.precision, x.driver)
    for _ in range(4):
        start = time.perf_counter()
        loss = step(batch).item()
        print(f"Loss {loss:.4f} in {1e3 * (time.perf_counter() - start):.0f} ms", flush=True)
    print_profile(step.session, lambda: step(batch), rows=x.rows)


if __name__ == "__main__":
    main()
