"""One Adam step, the same function for every system. As a program, it serves one system."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.real_models.models import MODELS, Batch, Model
from benchmarks.training.trainers import Step, Trainer

OURS = ("one", "two")  # devices, on the same cores
PEERS = ("eager", "compiled")
PRECISIONS = ("float32", "bfloat16")
_LEARNING_RATE = 1e-4
_BATCHES = 2


def training_step(
    model: Model, system: str, precision: str, driver: str
) -> tuple[Callable[[Batch], torch.Tensor], list[Batch]]:
    torch.manual_seed(0)
    network = model.network().train().to(memory_format=torch.channels_last)
    batches = [model.batch() for _ in range(_BATCHES)]
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, fused=True)
    forward = torch.compile(network) if system == "compiled" else network

    def step(batch: Batch) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = forward(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return _decorated(step, system, driver) if system in OURS else step, batches


def _decorated(step: Callable[..., Any], system: str, driver: str) -> Any:
    import dataflow as df

    count = OURS.index(system) + 1
    device = df.LogicalDevice("CPU", driver=driver, cores=2 // count)
    strategy = df.distribute.MirroredStrategy() if count > 1 else None
    return df.torch.function(step, devices=[device] * count, strategy=strategy)


class RealTrainer(Trainer):
    """A workload is named by a model and a precision, with a space between them."""

    def __init__(self, system: str, driver: str) -> None:
        workloads = {f"{name} {x}": (MODELS[name], x) for name in MODELS for x in PRECISIONS}
        super().__init__(self._open, workloads=workloads)
        self._system, self._driver, self._function = system, driver, None

    def _open(self, workload: tuple[Model, str]) -> Step:
        if self._function and self._system in OURS:
            self._function.session.close()
        self._function = self._step = None
        gc.collect()
        model, precision = workload
        self._function, batches = training_step(model, self._system, precision, self._driver)
        return lambda number: self._function(batches[number % _BATCHES]).item()


if __name__ == "__main__":
    RealTrainer(*sys.argv[1:]).serve()
