"""PyTorch's side. These functions run in a child process of their own."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import kernels, kernels_on_pytorch
from benchmarks.gpu.suites import SUITES
from benchmarks.gpu.timing import kernel_figures, step_figures
from benchmarks.training.on_pytorch import build


def describe(ours: dict[str, Any]) -> dict[str, Any]:
    """Its `device` is the one that we measure, or None if PyTorch does not drive that."""
    return {"version": torch.__version__, "device": "cpu" if ours["simulated"] else _gpu(ours)}


def _gpu(ours: dict[str, Any]) -> str | None:
    if not torch.accelerator.is_available():
        return None
    kind = torch.accelerator.current_accelerator().type
    if kind == "mps":
        return kind if ours["driver"] == "apple" else None
    properties = torch.get_device_module(kind).get_device_properties
    gpus = {f"{kind}:{n}": properties(n) for n in range(torch.accelerator.device_count())}
    same = [name for name, x in gpus.items() if ours["identity"].startswith(_address(x))]
    alike = [name for name, x in gpus.items() if x.name == ours["model"]]
    return next(iter(same + alike), None)


def _address(gpu: Any) -> str:
    if not hasattr(gpu, "pci_bus_id"):
        return "unknown"
    return f"pci:{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"


def _measurement(measure: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Sets PyTorch up for a mode. Afterwards it frees the GPU's memory, which we may need."""

    def measured(device: str, mode: str, *arguments: object) -> dict[str, Any]:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = mode != "float32"
        torch.backends.cudnn.benchmark = True
        if device == "cpu":
            # Its idle threads would spin on the cores that stand in for our GPU.
            torch.set_num_threads(1)
            return measure(device, mode, *arguments)
        if torch.accelerator.device_count() > 1:
            torch.accelerator.set_device_index(device)
        figures = measure(device, mode, *arguments)
        gc.collect()
        torch.get_device_module(device).empty_cache()
        return figures

    return measured


@_measurement
def kernel(device: str, mode: str, suite: str, number: int) -> dict[str, float]:
    problem = SUITES[suite].problems[number]
    dtype = torch.bfloat16 if mode == "bfloat16" else torch.float32
    operands = [torch.from_numpy(x).to(device, dtype) for x in kernels.operands(problem)]
    launch, as_ours = kernels_on_pytorch.launcher(kernels.pytorch_request(problem), operands)
    error = kernels.error_of(as_ours(launch()).float().cpu().numpy(), kernels.expected(problem))
    timer = partial(kernels_on_pytorch.least_seconds, launch, device)
    return kernel_figures(problem, timer) | {"error": error}


@_measurement
def steps(device: str, mode: str, suite: str, name: str) -> dict[str, Any]:
    options = {"autocast": mode in ("bfloat16", "compiled"), "compiled": mode == "compiled"}
    if mode == "compiled":
        # Every model's loss is one function, which would be taken to have varying sizes.
        torch.compiler.reset()
    return step_figures(partial(build, device=device, **options), suite, name)
