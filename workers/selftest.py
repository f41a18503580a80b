"""The self-test: what a device must compute as NumPy does before a Session may use it.

Each check is a small graph that is planned, generated, built and run as a user's is. Between them
they reach every kernel generator. Most sizes are ragged, since drivers go wrong at tiles' edges.
Where a sum feeds a comparison its terms are small whole numbers, which add exactly in any order.

`devices/verdicts.py` calls `run` in a process of its own, and likewise `run_feature` before a
vendor-specific path is first used.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import dataflow as df
from dataflow import dtypes
from dataflow.core.device_names import DeviceName
from dataflow.core.shapes import TensorType
from dataflow.ir import evaluator
from dataflow.lowering.request import Request
from dataflow.primitives import elementwise
from placement.fusion.kernel import Instruction, Kernel
from placement.topology import Device, Topology
from workers.backends.base import Backend, Call, OverlappingBackend
from workers.backends.gpu import GpuBackend
from workers.backends.opencl import OpenCLBackend
from workers.backends.staging import LARGEST_BLOCK
from workers.codegen.attention import gpu as gpu_attention
from workers.codegen.contraction import packing
from workers.codegen.gpu.instructions import MATRIX_INSTRUCTIONS
from workers.codegen.gpu.subgroups import SHUFFLES
from workers.devices.hardware import PASSED, WRONG, Hardware
from workers.driver.client import Client
from workers.driver.device_set import DeviceSet
from workers.driver.initialiser import Initialiser
from workers.driver.launch import on_backends
from workers.driver.runner import Runner
from workers.runtime.opening import open_backend
from workers.runtime.worker import Settings

# OpenCL allows its functions an error of up to 16 units in the last place, or 2e-6.
_TOLERANCES = {"float16": 2e-3, "float32": 5e-5, "float64": 1e-12}
_STEPS = 12


class Mismatch(Exception):
    """The device gave a wrong value."""


class _Inputs:
    """Makes seeded placeholders, which unlike constants cannot be folded away."""

    def __init__(self) -> None:
        self.feeds: dict[df.Tensor, np.ndarray] = {}
        self._rng = np.random.default_rng(0)

    def of(self, array: np.ndarray) -> df.Tensor:
        fed = df.placeholder(df.as_dtype(array.dtype), array.shape)
        self.feeds[fed] = array
        return fed

    def real(self, *shape: int, dtype: str = "float32") -> df.Tensor:
        return self.of(self._rng.normal(size=shape).astype(dtype))

    def whole(self, *shape: int, dtype: str = "float32") -> df.Tensor:
        return self.of(self._rng.integers(-3, 4, shape).astype(dtype))

    def indices(self, bound: int, *shape: int) -> df.Tensor:
        return self.of(self._rng.integers(bound, size=shape))


def _elementwise(given: _Inputs) -> list[df.Tensor]:
    x, n = given.real(37, 29), given.indices(1 << 40, 37, 29)
    special = given.of(np.resize(np.array([np.nan, np.inf, -np.inf, 0, 1], np.float32), (37, 29)))
    y = df.exp(x) / df.sqrt(x * x + 1.0) + df.tanh(x) * df.log(df.abs(x) + given.real(29) ** 2)
    return [y, df.cast(y, df.float16), df.where(x > 0, special * x, y), n // 7 + n % 1000]


def _random_numbers(given: _Inputs) -> list[df.Tensor]:
    return [df.random_uniform([37, 29], seed=1)]


def _data_movement(given: _Inputs) -> list[df.Tensor]:
    x = given.real(70, 45)
    rows = df.gather(df.pad(x[:, 3:], [[1, 2], [2, 0]]), given.indices(73, 19))
    return [rows, df.transpose(x), df.concat([given.real(70, 9) for _ in range(9)], 1)]


def _reductions(given: _Inputs) -> list[df.Tensor]:
    return [
        df.reduce_sum(given.whole(70_001)),
        df.reduce_max(given.real(301, 45), 0),
        df.argmax(given.real(19, 301), 1),
        df.nn.softmax(given.real(19, 301)),
    ]


def _products(given: _Inputs) -> list[df.Tensor]:
    hidden = df.nn.relu(df.matmul(given.whole(131, 67), given.whole(67, 133)) + given.whole(133))
    return [hidden, df.matmul(given.whole(2051, 19), given.whole(2051, 21), transpose_a=True)]


def _attention(given: _Inputs, dtype: str = "float32") -> list[Any]:
    rows = (df.cast(given.real(1, 80, 2, 16, dtype=dtype), "float32") for _ in range(4))
    query, key, value, grad = rows
    output = df.nn.dot_product_attention(query, key, value, is_causal=True)
    return [output, *df.gradients(output, [query, key, value], grad)]


def _convolutions(given: _Inputs) -> list[Any]:
    images, filters = given.whole(2, 11, 9, 5), given.whole(3, 3, 5, 19)
    pooled = df.nn.max_pool(df.nn.conv2d(images, filters, 1, "SAME"), 2, 2, "SAME")
    return [
        pooled,
        *df.gradients(pooled, [images, filters], given.whole(2, 6, 5, 19)),
        df.nn.depthwise_conv2d(images, given.whole(3, 3, 5, 1), [1, 2, 2, 1], "VALID"),
    ]


def _full_tiles(given: _Inputs) -> list[df.Tensor]:
    """What large layers get on a GPU: the largest tiles, with vector loads and no edges."""
    images, filters = given.whole(1, 9, 17, 128), given.whole(2, 2, 128, 128)
    return [
        df.matmul(given.whole(128, 128), given.whole(128, 128), transpose_a=True),
        df.nn.conv2d(images, filters, 1, "VALID"),
    ]


def _scatters(given: _Inputs) -> list[df.Tensor]:
    return [df.unsorted_segment_sum(given.whole(301, 19), given.indices(23, 301), 23)]


def _sorts_and_scans(given: _Inputs) -> list[df.Tensor]:
    ascending = given.of(np.linspace(-2, 2, 301, dtype=np.float32))
    found = df.searchsorted(ascending, given.real(37))
    return [df.argsort(given.real(3, 301)), found, df.cumsum(given.whole(3, 301), 1)]


def _cpu_algorithms(given: _Inputs) -> list[df.Tensor]:
    """A product that skips zeros, one of a matrix and a vector, and Winograd's convolution."""
    weights = given.whole(261, 259)
    return [
        df.matmul(df.nn.relu(given.whole(131, 261)), weights),
        df.matmul(given.whole(1, 261), weights),
        df.nn.conv2d(given.whole(2, 15, 13, 64), given.whole(3, 3, 64, 64), 1, "SAME"),
    ]


def _float64(given: _Inputs) -> list[df.Tensor]:
    x = given.real(37, 29, dtype="float64")
    return [df.exp(x) / (x * x + 1.0)]


def _updates_in_place(given: _Inputs) -> list[df.Tensor | df.Operation]:
    weights = df.Variable(np.ones((301, 301), np.float32))
    return [df.assign(weights, weights * 0.5 + given.whole(301)).op]


def _batches(given: _Inputs) -> list[df.Tensor | df.Operation]:
    """Two sums that end in one launch, and two updates that share another."""
    weights = {size: df.Variable(np.ones(size, np.float32)) for size in (12, 1028)}
    updates = (df.assign(x, x + given.whole(size)).op for size, x in weights.items())
    return [*(df.reduce_sum(given.whole(1024, 12), 0) for _ in range(2)), *updates]


def _bfloat16_pairs(given: _Inputs) -> list[df.Tensor]:
    """Each way of packing each operand, with odd and even sums. They are exact until rounded."""

    def half(*shape: int) -> df.Tensor:
        return given.whole(*shape, dtype="bfloat16")

    return [
        df.matmul(half(37, 70), half(133, 70), transpose_b=True),
        df.matmul(half(37, 71), half(71, 45)),
        df.matmul(half(71, 61), half(71, 133), transpose_a=True),
    ]


def _matrix_instruction(given: _Inputs) -> list[df.Tensor]:
    """Both types, both orders of each operand, loads of every kind, and a sum of many rounds."""
    bfloat16, float16 = (partial(given.whole, dtype=x) for x in ("bfloat16", "float16"))
    return [
        df.matmul(bfloat16(128, 328), bfloat16(328, 128)),
        df.matmul(float16(200, 120), float16(136, 200), transpose_a=True, transpose_b=True),
        df.matmul(bfloat16(45, 37), bfloat16(45, 22), transpose_a=True),
        df.nn.conv2d(bfloat16(2, 7, 6, 8), bfloat16(3, 2, 8, 24), 1, "SAME"),
        # Its weights are rounded to bfloat16, so only its first two digits are compared.
        *(x * 1e-3 for x in _attention(given, "bfloat16")),
    ]


def _shuffle(given: _Inputs) -> list[df.Tensor]:
    """Rows that share a subgroup, that fill one, and that span several."""
    rows = [given.whole(37, length) for length in (13, 130, 3001)]
    return [
        *(df.reduce_sum(x, 1) for x in rows),
        *(x - df.reduce_max(x, 1, keepdims=True) for x in rows),
    ]


# For each name that `backends/features.py` can give, a graph whose kernels use that feature.
# A GPU's attention is checked likewise, so that a model without any does not wait for that.
FEATURES: dict[str, Callable[[_Inputs], Sequence[Any]]] = {
    gpu_attention.PLAIN: _attention,
    packing.INSTRUCTION: _bfloat16_pairs,
    **dict.fromkeys(MATRIX_INSTRUCTIONS, _matrix_instruction),
    **dict.fromkeys(SHUFFLES, _shuffle),
}


def _run_graph(
    build: Callable[[_Inputs], Sequence[Any]], backend: Backend, device: Device, steps: int = 1
) -> None:
    """Compares the fetches, and each variable as it is straight after each step."""
    graph, given = df.Graph(), _Inputs()
    with graph.as_default():
        request = Request(graph, build(given), given.feeds)
    initial, state = Initialiser(graph).first, dict[str, np.ndarray]()

    def read(name: str) -> np.ndarray:
        return state[name] if name in state else np.asarray(initial(name, read))

    runner = Runner(*on_backends([backend]), initial)
    with closing(Client(DeviceSet(runner, Topology((device,))))) as client:
        step = client.compile(request.lower(simplified=False))
        for _ in range(steps):
            expected = evaluator.evaluate(step.computation, request.feeds, read)
            state |= expected.writes
            fetched = step(*request.feeds)
            for name, value in client.read(expected.writes).items():
                _compare(value, state[name], "a variable")
            for number, pair in enumerate(zip(fetched, expected.fetches, strict=True), 1):
                _compare(*pair, f"result {number}")


def _run_on_one_unit(backend: Backend, device: Device) -> None:
    """Tiles shrink to occupy every compute unit, so a small problem gets large ones only on one."""
    assert isinstance(backend, OpenCLBackend)
    one_unit = GpuBackend(backend.device, replace(backend.target, compute_units=1))
    _run_graph(_full_tiles, one_unit, device)


def _run_transfers(backend: Backend) -> None:
    """Uploads, kernels and downloads that reuse two buffers, with no wait until all are queued."""
    type = TensorType(dtypes.int32, (LARGEST_BLOCK // 4 + 1001,))
    source, total = backend.allocate(type.nbytes), backend.allocate(type.nbytes)
    kernel = Kernel((type, type), (Instruction(elementwise.add, (0, 1), type),), (2,))
    (add,) = backend.prepare([Call(kernel, (total, source), (total,))])
    terms = np.random.default_rng(0).integers(1 << 20, size=(4, *type.shape), dtype=np.int32)
    sums, readings = np.zeros_like(terms), []
    overlapping = backend if isinstance(backend, OverlappingBackend) else None
    # One round goes through pinned memory, if the driver has any.
    pinned = (x[-1].view(np.uint8) for x in (terms, sums))
    unpins = list(map(overlapping.pin, pinned)) if overlapping else []
    backend.write(total, sums[0])
    for term, into in zip(terms, sums, strict=True):
        (overlapping.start_write if overlapping else backend.write)(source, term)
        add()
        if overlapping:
            readings.append(overlapping.start_read(total, into))
        else:
            backend.read(total, into)
    for reading in readings:
        reading.wait()
    backend.finish()
    for unpin in unpins:
        unpin()
    _compare(sums, terms.cumsum(0, np.int32), "a download")


def _run_from_disk(backend: Backend, device: Device) -> None:
    """Later processes give the driver the binaries that it made, and not the source."""
    assert isinstance(backend, OpenCLBackend)
    backend.compiler.forget()
    _run_graph(_reductions, backend, device)


def _compare(actual: np.ndarray, expected: np.ndarray, what: str) -> None:
    if tolerance := _TOLERANCES.get(expected.dtype.name):
        agree = np.isclose(actual, expected, tolerance, tolerance, equal_nan=True)
    else:
        agree = actual == expected
    if not agree.all():
        at = tuple(np.argwhere(~agree)[0].tolist())
        raise Mismatch(
            f"{what} has {actual[at]} at {list(at)} where NumPy has {expected[at]}, and "
            f"{agree.size - agree.sum():,} of its {agree.size:,} values differ"
        )


def _planned_as(backend: Backend, hardware: Hardware) -> Device:
    return Device(
        DeviceName(0, hardware.kind, 0),
        driver=hardware.driver,
        float64=hardware.float64,
        uses_host_memory=backend.uses_host_memory,
    )


def _checks(backend: Backend, hardware: Hardware) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each check's name, and a function that raises if it fails."""
    device = _planned_as(backend, hardware)

    def check(build: Callable[[_Inputs], Any], steps: int = 1) -> tuple[str, Callable[[], None]]:
        name = build.__name__.replace("_", " ").strip()
        return name, lambda: _run_graph(build, backend, device, steps)

    yield "overlapped transfers", lambda: _run_transfers(backend)
    yield check(_updates_in_place, _STEPS)
    yield from map(check, (_elementwise, _random_numbers, _data_movement, _reductions))
    yield from map(check, (_products, _convolutions, _scatters, _sorts_and_scans))
    if hardware.kind == "CPU":
        yield check(_cpu_algorithms)
    else:
        yield check(_batches)
        yield "full tiles", lambda: _run_on_one_unit(backend, device)
    if hardware.float64:
        yield check(_float64)
    yield "stored programs", lambda: _run_from_disk(backend, device)


def run(described: str) -> Iterator[tuple[str, str]]:
    """Gives each check's name as it begins, and again with its outcome."""
    hardware = Hardware(**json.loads(described))
    backend = open_backend(hardware, Settings(simulated_gpu=hardware.simulated is not None))
    return _outcomes(_checks(backend, hardware))


def run_feature(described: str, schedule: str, name: str) -> Iterator[tuple[str, str]]:
    """The same for one feature, on one compute unit so that small problems get large tiles."""
    hardware = Hardware(**json.loads(described))
    opened = open_backend(hardware, Settings(hardware.simulated is not None))
    assert isinstance(opened, OpenCLBackend)
    target = replace(opened.target, schedule=schedule, compute_units=1, features=(name,))  # type: ignore[arg-type]
    backend = OpenCLBackend(opened.device, own_memory=not opened.uses_host_memory, target=target)
    device = replace(_planned_as(backend, hardware), forced_schedule=schedule)
    return _outcomes([(name, lambda: _run_feature(backend, device, name))])


def _run_feature(backend: OpenCLBackend, device: Device, name: str) -> None:
    used: list[str] = []

    def note(feature: str) -> str:
        used.append(feature)
        return ""

    backend.check_feature = note
    _run_graph(FEATURES[name], backend, device)
    if name not in used:
        raise df.errors.UnimplementedError("No kernel of its check could use it on this device.")


def _outcomes(checks: Iterable[tuple[str, Callable[[], None]]]) -> Iterator[tuple[str, str]]:
    for name, check in checks:
        yield name, ""
        try:
            check()
        except Mismatch as mismatch:
            yield name, f"{WRONG}{mismatch}"
        except df.errors.DataflowError as error:
            yield name, " ".join(str(error).split())[:600]
        else:
            yield name, PASSED
