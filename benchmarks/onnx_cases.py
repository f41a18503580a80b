"""ONNX's own node cases, run on OpenCL. A full run rewrites the table in docs/onnx-operators.md.

python -m benchmarks.onnx_cases [--driver D] [--only REGEX] [--jobs N]
"""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import dataflow as df
import dataflow.onnx.ops
from dataflow.dtypes import kind_of
from dataflow.onnx.registry import find
from dataflow.onnx.types import UnsupportedError
from dataflow.primitives.boundary import Check
from dataflow.primitives.flow import Call
from dataflow.primitives.lists import OnLists
from dataflow.signal.fourier import Fourier
from workers.session import LocalSession

PAGE = Path(__file__).parent.parent / "docs" / "onnx-operators.md"
HEADING = "## Operators\n"
# These expect the rounding error of NumPy's float32 FFT where the exact result is zero. They are
# compared, within their own tolerances, with what ONNX's reference gives in float64.
ROUNDED = {"test_dft_inverse", "test_dft_inverse_opset19"}
CASES_A_SESSION = 40


@dataclass(frozen=True)
class Outcome:
    case: str
    operator: str
    verdict: str  # passed, refused, wrong, crashed, or on the host
    detail: str = ""


def node_cases() -> list[Any]:
    """Those of the default domain whose inputs and outputs are tensors, without expanded twins."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [
        case
        for case in cases
        if "_expanded" not in case.name
        and not any(node.domain for node in case.model.graph.node)
        and all(x.type.HasField("tensor_type") for x in case.model.graph.input)
        and all(x.type.HasField("tensor_type") for x in case.model.graph.output)
    ]


def outcomes(cases: Sequence[Any], driver: str | None = None) -> list[Outcome]:
    devices = [df.LogicalDevice("CPU", driver=driver)]
    with df.Graph().as_default(), LocalSession(devices=devices) as session:
        if session.devices[0].driver == "numpy" and driver != "numpy":
            raise df.errors.UnavailableError("No OpenCL driver for the CPU works.")
        return [Outcome(x.name, x.model.graph.node[0].op_type, *judged(x, session)) for x in cases]


def outcomes_in_processes(cases: Sequence[Any], driver: str | None, jobs: int) -> Iterator[Outcome]:
    groups = [cases[at : at + CASES_A_SESSION] for at in range(0, len(cases), CASES_A_SESSION)]
    # OpenCL does not survive a fork.
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        for results in pool.map(partial(outcomes, driver=driver), groups):
            yield from results


def judged(case: Any, session: Any) -> tuple[str, str]:
    try:
        first = len(session.graph.get_operations())
        try:
            model = df.onnx.load(case.model)
        except df.errors.UnimplementedError as error:
            return "refused", re.sub(r" \(at .*", "", str(error).split("\n", 1)[1])
        outputs = list(model.outputs.values())
        for inputs, expected in case.data_sets:
            feeds = dict(zip(model.inputs, map(as_array, inputs), strict=True))
            if case.name in ROUNDED:
                expected = in_float64(case.model, feeds)
            actual = session.run(outputs, {model.inputs[name]: x for name, x in feeds.items()})
            for ours, theirs in zip(actual, map(as_array, expected), strict=True):
                if difference := compared(np.asarray(ours), theirs, case):
                    return "wrong", difference
        if hosted := on_the_host(session, first, outputs):
            return "on the host", ", ".join(hosted)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    return "passed", ""


def as_array(value: Any) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def in_float64(model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    wide = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in feeds.items()}
    return [y.astype(np.float32) for y in ReferenceEvaluator(model).run(None, wide)]


def compared(ours: np.ndarray, theirs: np.ndarray, case: Any) -> str:
    """How they differ, if they do. Integers must be equal."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype}{ours.shape} for {theirs.dtype}{theirs.shape}"
    agree = ours == theirs
    if kind_of(ours.dtype) == "f":
        wide = ours.astype(np.float64), theirs.astype(np.float64)
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if ours.dtype == df.bfloat16 else case.rtol
        agree = np.isclose(*wide, rtol, case.atol, equal_nan=True)
    return "" if agree.all() else f"{ours[~agree][:4]} for {theirs[~agree][:4]}"


def on_the_host(session: Any, first: int, outputs: Sequence[df.Tensor]) -> list[str]:
    """The ops that NumPy computed in a device's place.

    The driver may work out sizes and predicates, and hand a loop's rows in and out. A worker may
    check indices. None of those makes a result.
    """
    ops = session.graph.get_operations()[first:]
    hosted = [op.name for op in ops if is_hosted(op._primitive)]
    runs = session._dispatcher.segment_cache._flattened.values()
    segments = [x for flattened in runs for x in flattened.segments()]
    # A short Fourier transform lowers to a matrix product, so only one that is left is NumPy's.
    lowered = (node.primitive for segment in segments for node in segment.computation.nodes)
    hosted += ["Fourier" for primitive in lowered if isinstance(primitive, Fourier)]
    in_driver = {name for segment in segments for name in segment.in_driver}
    computed = (y.op for y in outputs if not isinstance(y.op._primitive, OnLists))
    return hosted + [op.name for op in computed if op.name in in_driver]


def is_hosted(primitive: Any) -> bool:
    is_numpy = isinstance(primitive, Call) or primitive.host_only or primitive.in_driver
    return is_numpy and not isinstance(primitive, Check | OnLists | Fourier)


def table(results: Sequence[Outcome], driver: str) -> str:
    by_operator = defaultdict(list)
    for result in results:
        by_operator[result.operator].append(result)
    total = Counter(result.verdict for result in results)
    lines = [
        f"With onnx {onnx.__version__} and the `{driver}` driver, {total['passed']:,} of "
        f"{len(results):,} cases pass and {total['refused']:,} are refused.",
        "",
        "| Operator | Built by | Passed | Refused | For |",
        "|---|---|--:|--:|---|",
    ]
    for name in sorted({x.name for x in onnx.defs.get_all_schemas() if not x.domain}):
        counts = Counter(result.verdict for result in by_operator[name])
        refusals = (x.detail for x in by_operator[name] if x.verdict == "refused")
        reasons = sorted({line.strip() for detail in refusals for line in detail.splitlines()})
        types = [x.removeprefix("type ") for x in reasons if x.startswith("type ")]
        others = [x for x in reasons if not x.startswith(("type ", "operator "))]
        why = "; ".join(filter(None, [", ".join(types), *others]))
        lines.append(
            f"| {name} | {maker(name)} | {counts['passed']} | {counts['refused']} | {why} |"
        )
    return "\n".join(lines) + "\n"


def maker(operator: str) -> str:
    try:
        _, converter = find(operator, onnx.defs.onnx_opset_version())
    except UnsupportedError:
        return "not supported"
    return "converter" if converter else "definition"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver", help="as df.list_devices() names it; by default, the best")
    parser.add_argument("--only", help="run the cases whose names match, and write no table")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes run cases")
    options = parser.parse_args()
    cases = [case for case in node_cases() if re.search(options.only or "", case.name)]
    results = []
    for result in outcomes_in_processes(cases, options.driver, options.jobs):
        results.append(result)
        if result.verdict not in ("passed", "refused"):
            print(f"{result.case}: {result.verdict}: {result.detail:.300}", flush=True)
    counts = Counter(result.verdict for result in results)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    is_sound = set(counts) <= {"passed", "refused"}
    if is_sound and not options.only and options.driver != "numpy":
        driver = options.driver or next(x.driver for x in df.list_devices() if x.kind == "CPU")
        prose = PAGE.read_text().partition(HEADING)[0]
        PAGE.write_text(f"{prose}{HEADING}\n{table(results, driver)}")
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
