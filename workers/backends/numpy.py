"""A CPU device for machines with no OpenCL driver: each kernel runs by its NumPy definition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.errors import ResourceExhaustedError
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.ir.fused import Fused
from dataflow.primitives.standalone import Standalone
from dataflow.support.symbolic.size import bound
from placement.fusion.kernel import Kernel
from workers.backends.base import Call, Resizable
from workers.support.headroom import require_headroom


class NumpyBackend:
    uses_host_memory = True

    def allocate(self, nbytes: int) -> np.ndarray:
        require_headroom(nbytes)
        try:
            return np.empty(nbytes, np.uint8)
        except MemoryError:
            raise ResourceExhaustedError(f"The host cannot allocate {nbytes:,} bytes.") from None

    def wrap(self, host: np.ndarray) -> np.ndarray:
        return host

    def release(self, memory: np.ndarray) -> None:
        """An array frees itself."""

    def write(self, memory: np.ndarray, array: np.ndarray, offset: int = 0) -> None:
        memory[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)

    def read(self, memory: np.ndarray, into: np.ndarray, offset: int = 0) -> None:
        into.reshape(-1).view(np.uint8)[:] = memory[offset : offset + into.nbytes]

    def copy(self, source: np.ndarray, destination: np.ndarray, offset: int, nbytes: int) -> None:
        self.write(destination, source[:nbytes], offset)

    def prepare(self, calls: Sequence[Call]) -> list[Callable[[], object]]:
        return [partial(_run, call) for call in calls]

    def prepare_resizable(self, calls: Sequence[Call]) -> Resizable:
        numbers = {kernel: n for n, kernel in enumerate(dict.fromkeys(x.kernel for x in calls))}
        kernels: list[Kernel] = []

        def launch(call: Call, number: int) -> None:
            _run(replace(call, kernel=kernels[number]))

        def resize(sizes: Sequence[int]) -> bool:
            kernels[:] = bound(list(numbers), sizes)
            return False

        return Resizable([partial(launch, call, numbers[call.kernel]) for call in calls], resize)

    def packs(self, kernel: Kernel, sizes: Sequence[int] = ()) -> bool:
        return False

    def working_bytes(self, kernel: Kernel) -> int:
        return sum(
            step.type.nbytes
            for step in kernel.body
            if getattr(step.primitive, "overwrites", None) is None
        )

    def finish(self) -> None:
        """Nothing is ever queued."""

    def keep_code(self) -> None:
        """Nothing is compiled."""

    def require_device(self) -> None:
        """The host is never lost."""

    def source(self, kernel: Kernel, sizes: Sequence[int] = ()) -> str:
        return "\n".join(
            f"v{number} = {step.primitive}({', '.join(f'v{x}' for x in step.operands)})"
            for number, step in enumerate(kernel.body, len(kernel.inputs))
        )


def _run(call: Call) -> None:
    kernel = call.kernel
    values = [_view(*pair) for pair in zip(call.inputs, kernel.inputs, strict=True)]
    several: dict[int, np.ndarray] = {}
    for step in kernel.body:
        operands = [values[number] for number in step.operands]
        own = step.primitive
        if isinstance(own, Fused):
            several = several or own.evaluate_several(kernel.fused_results, *operands)
            values.append(several[own.result])
            continue
        if (
            isinstance(own, Standalone)
            and own.overwrites is not None
            and np.may_share_memory(operands[own.overwrites], call.outputs[0])
        ):
            with np.errstate(all="ignore"):
                own.evaluate_in_place(*operands)
            return
        values.append(evaluate_primitive(step.primitive, step.type, operands))
    # A result may be a view of an input that another output is about to overwrite.
    results = [np.require(values[number], requirements="O") for number in kernel.outputs]
    for memory, number, result in zip(call.outputs, kernel.outputs, results, strict=True):
        _view(memory, kernel.type_of(number))[...] = result


def _view(memory: np.ndarray, type: TensorType) -> np.ndarray:
    return memory[: type.nbytes].view(type.dtype.dtype).reshape(type.shape)
