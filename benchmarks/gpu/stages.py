"""What is measured in which order, and how the time is shared out."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Mapping
from importlib.util import find_spec
from pathlib import Path

from benchmarks import kernels
from benchmarks.gpu import targets
from benchmarks.gpu.child import Child, Fault
from benchmarks.gpu.report import OURS, OURS_HALF, SIMULATED, Report, Result, Status
from benchmarks.gpu.suites import SUITES
from benchmarks.training.measures import LOSS_TOLERANCE, loss_error
from placement.fusion.kernel import CONTRACTIONS

# Each stage's share of the time. What one does not use goes to the later ones.
SHARES = {"tuning": 0.3, "kernels": 0.25, "steps": 0.45}
# A call that takes more than this share of the whole time is taken to hang.
_PATIENCE = {"set-up": 1 / 3, "tuning": 1 / 15, "kernels": 1 / 12, "steps": 1 / 4}
# PyTorch's modes, and how far off a kernel and the losses may be. They need only show that it
# computes the same thing: cuDNN's float32 may be Winograd's or an FFT's.
MODES = {"float32": (1e-3, LOSS_TOLERANCE), "tf32": (1e-2, 0.25), "bfloat16": (5e-2, 0.25)}
_NUMPY = "numpy"
_PRECISIONS = {OURS: "float32", OURS_HALF: "bfloat16", _NUMPY: "float32"}
# Against the exact sums of the rounded operands. Matrix instructions truncate as they add.
_HALF_TOLERANCE = 1e-3


class Run:
    def __init__(
        self,
        index: int,
        suite: str | None,
        seconds: float,
        output: Path,
        environment: Mapping[str, str],
    ) -> None:
        """With no suite, the device decides."""
        self.report = Report(suite)
        self._index, self._seconds, self._output = index, seconds, output
        self._start = time.monotonic()
        self._end = self._deadline = self._start + seconds
        self._children = {name: Child(environment) for name in ("on_dataflow", "on_pytorch")}

    def all(self, stages: Collection[str]) -> None:
        methods: dict[str, Callable[[], None]] = {
            "tuning": self._tune,
            "kernels": self._kernels,
            "steps": self._steps,
        }
        due = [name for name in SHARES if name in stages]
        try:
            self._save()
            self._self_test()
            if self._find_device():
                for position, name in enumerate(due):
                    share = SHARES[name] / sum(map(SHARES.__getitem__, due[position:]))
                    now = time.monotonic()
                    self._deadline = now + share * (self._end - now)
                    methods[name]()
            self.report.targets = list(targets.judged(self.report))
            self.report.finished = True
        finally:
            for child in self._children.values():
                child.close()
            self._save()

    def _self_test(self) -> None:
        result = self._call("set-up", "self-test", OURS, "on_dataflow:self_test")
        self.report.devices = result.figures.pop("devices", [])
        faults = [
            f"{device['model']} ({device['driver']}), {check}: {verdict}"
            for device in self.report.devices
            for check, verdict in device["checks"].items()
            if verdict != "passed"
        ]
        if faults:
            result.status, result.detail = Status.WRONG, "; ".join(faults)
        elif self.report.devices and not any(x["checks"] for x in self.report.devices):
            result.status, result.detail = Status.UNCHECKED, "there is no OpenCL device"
        self._add(result)

    def _find_device(self) -> bool:
        report = self.report
        result = self._call("set-up", "device", OURS, "on_dataflow:describe", self._index)
        report.device, result.figures = result.figures or None, {}
        self._add(result)
        if not report.device:
            return False
        report.simulated = report.device["simulated"]
        report.suite = report.suite or ("small" if report.simulated else "full")
        if report.simulated:
            print(SIMULATED, flush=True)
        if find_spec("torch"):
            result = self._call("set-up", "device", "pytorch", "on_pytorch:describe", report.device)
            report.pytorch, result.figures = result.figures or None, {}
            self._add(result)
        if not self._pytorch_device:
            print("There is no PyTorch here that drives this GPU.", flush=True)
        return True

    @property
    def _pytorch_device(self) -> str | None:
        return self.report.pytorch and self.report.pytorch["device"]

    def _tune(self) -> None:
        """A block with no rate is never used, so a kind that was cut short keeps its estimates."""
        suite, rates = SUITES[self.report.suite], []
        for kind, blocks in list(self.report.device["blocks"].items())[suite.tuned_kinds]:
            found = {block: self._rate(kind, block) for block in blocks[suite.tuned_blocks]}
            if None not in found.values():
                rates += [(kind, block, rate) for block, rate in found.items() if rate > 0]
        self._deadline = self._end
        call = "on_dataflow:save_rates", self._index, rates
        self._add(self._call("tuning", "saving", OURS, *call))

    def _rate(self, kind: str, block: str) -> float | None:
        """None if there was no time for it."""
        call = "on_dataflow:block_rate", self._index, self.report.suite, kind, block
        result = self._call("tuning", f"{kind} {block}", OURS, *call)
        rate = result.figures.get("gflops", 0)
        if math.isnan(rate):
            result.status = Status.WRONG
        elif result.figures and not rate:
            result.status, result.detail = Status.UNCHECKED, "its work-groups are too large"
        self._add(result)
        return None if result.status is Status.OUT_OF_TIME else rate

    def _kernels(self) -> None:
        for number, problem in enumerate(SUITES[self.report.suite].problems):
            tolerances = {OURS: kernels.TOLERANCE}
            if problem.is_tiled:
                tolerances[OURS_HALF] = _HALF_TOLERANCE
            if self._pytorch_device:
                modes = MODES if isinstance(problem.primitive, CONTRACTIONS) else ["float32"]
                tolerances |= {mode: MODES[mode][0] for mode in modes}
            for system, tolerance in tolerances.items():
                result = self._measure("kernels", problem.label, system, "kernel", number)
                if result.figures:
                    result.judge(result.figures["error"], tolerance)
                self._add(result)

    def _steps(self) -> None:
        """What may take minutes comes last: PyTorch's compiler, and NumPy as the reference."""
        suite = SUITES[self.report.suite]
        found: dict[str, dict[str, Result]] = {name: {} for name in suite.workloads}

        def train(name: str, system: str) -> None:
            result = found[name][system] = self._measure("steps", name, system, "steps", name)
            _judge_losses(found[name])
            self._add(result)

        for name in found:
            for system in (OURS, OURS_HALF, *(MODES if self._pytorch_device else ())):
                train(name, system)
        # The suite's smallest models are its last.
        for name in reversed(found):
            if found[name][OURS].status is Status.UNCHECKED:
                train(name, _NUMPY)
        for name in found if suite.compiles_pytorch and self._pytorch_device else ():
            train(name, "compiled")

    def _measure(
        self, stage: str, subject: str, system: str, function: str, what: object
    ) -> Result:
        """`system` is ours, NumPy, or a mode of PyTorch's."""
        subjects = self.report.suite, what
        if system in _PRECISIONS:
            index = None if system == _NUMPY else self._index
            call = f"on_dataflow:{function}", index, *subjects, _PRECISIONS[system]
        else:
            call = f"on_pytorch:{function}", self._pytorch_device, system, *subjects
            system = f"pytorch {system}"
        return self._call(stage, subject, system, *call)

    def _call(
        self, stage: str, subject: str, system: str, function: str, *arguments: object
    ) -> Result:
        start = time.monotonic()
        left, patience = self._deadline - start, _PATIENCE[stage] * self._seconds
        result = Result(stage, subject, system, Status.OUT_OF_TIME)
        if left <= 0:
            return result
        child = self._children[function.partition(":")[0]]
        try:
            result.figures = child.call(
                min(left, patience), f"{__package__}.{function}", *arguments
            )
            result.status = Status.PASSED
        except Fault as fault:
            if fault.status is not Status.HUNG or patience < left:
                result.status = fault.status
            result.detail = str(fault)
        result.wall_seconds = time.monotonic() - start
        return result

    def _add(self, result: Result) -> None:
        self.report.results.append(result)
        self._save()
        if result.wall_seconds:
            print(f"{self.report.seconds:4.0f} s  {result}", flush=True)

    def _save(self) -> None:
        self.report.seconds = time.monotonic() - self._start
        self.report.save(self._output)


def _judge_losses(results: Mapping[str, Result]) -> None:
    """Against the first float32 reference that has run."""
    ran = {system: result for system, result in results.items() if result.figures}
    references = (ran[system] for system in ("float32", _NUMPY) if system in ran)
    reference = next((x for x in references if math.isfinite(sum(x.figures["losses"]))), None)
    for system, result in ran.items():
        if reference is None:
            result.status = Status.UNCHECKED
        else:
            mode = (_PRECISIONS | {"compiled": "bfloat16"}).get(system, system)
            error = loss_error(result.figures["losses"], reference.figures["losses"])
            result.judge(error, MODES[mode][1])
