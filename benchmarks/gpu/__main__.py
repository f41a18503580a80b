"""Checks, tunes and times a GPU, beside PyTorch if it is installed. It needs no Ray or network.

    python -m benchmarks.gpu
    python -m benchmarks.gpu --stages steps --gpu 1 --output steps.json
    DATAFLOW_SIMULATED_GPUS=1 python -m benchmarks.gpu      # on the CPU, at small sizes

The status is 1 if there is no GPU, or if anything of ours failed or gave a wrong value.
"""

import argparse
import math
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu import machine
from benchmarks.gpu.stages import SHARES, Run
from benchmarks.gpu.suites import SUITES


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("--gpu", type=int, default=0, metavar="INDEX", help="as `dataflow devices` numbers them")
    add("--seconds", type=float, default=450, help="for the whole run (default 450)")
    add("--stages", nargs="*", choices=SHARES, default=list(SHARES), help="after the self-test")
    add("--suite", choices=SUITES, help="by default, small on a simulated GPU and full on others")
    add("--output", type=Path, default=Path("build/bench/gpu.json"), metavar="FILE")
    options = parser.parse_args(argv)
    if options.gpu < 0:
        parser.error("--gpu is zero or more")
    if not 0 < options.seconds < math.inf:
        parser.error("--seconds is a number above zero")
    if options.output.is_dir():
        options.output /= "gpu.json"
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.touch()
    except OSError as error:
        parser.error(f"cannot write {options.output}: {error.strerror}")
    return options


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        environment = machine.environment(cache)
        run = Run(options.gpu, options.suite, options.seconds, options.output, environment)
        run.report.machine = machine.describe()
        # Ctrl-C still gives the table of what was measured.
        with suppress(KeyboardInterrupt):
            run.all(options.stages)
    print(*run.report.lines(), f"Written to {options.output}", sep="\n")
    if run.report.finished and not run.report.device:
        print("No GPU was measured. DATAFLOW_SIMULATED_GPUS=1 tries this command on the CPU.")
    return 0 if run.report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
