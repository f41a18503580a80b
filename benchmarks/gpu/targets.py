"""The speeds that we aim for on a real GPU, as multiples of eager PyTorch's."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.gpu.report import OURS, OURS_HALF, Report, Status, Target
from benchmarks.gpu.suites import SUITES
from dataflow.primitives.matmul import MatMul

# A product with this many floating-point operations is large.
_LARGE = 3e10
_PRODUCTS = {"float32": 0.9, "bfloat16": 0.85}
# Its full speed takes `wgmma`, which we do not use.
_HOPPER_PRODUCTS = _PRODUCTS | {"bfloat16": 0.55}
_STEPS = {"float32": 1.0, "bfloat16": 0.7}


def judged(report: Report) -> Iterator[Target]:
    if not report.device or report.simulated:
        return
    suite, stages = SUITES[report.suite], {x.stage for x in report.results}
    products = (x for x in suite.problems if isinstance(x.primitive, MatMul))
    large = [x.label for x in products if x.flops >= _LARGE]
    of_products = _HOPPER_PRODUCTS if report.device.get("is_hopper") else _PRODUCTS
    passed = (x for x in report.results if x.status is Status.PASSED)
    seconds = {(x.subject, x.system): x.figures.get("seconds") for x in passed}
    for stage, subjects, least in (
        ("kernels", large, of_products),
        ("steps", suite.workloads, _STEPS),
    ):
        for subject in subjects if stage in stages else ():
            for precision, system in (("float32", OURS), ("bfloat16", OURS_HALF)):
                ours, theirs = (seconds.get((subject, x)) for x in (system, f"pytorch {precision}"))
                reached = theirs / ours if ours and theirs else None
                yield Target(subject, precision, least[precision], reached)
