"""The systems that take part, and how each is started."""

from __future__ import annotations

import os
from pathlib import Path

from benchmarks.training.on_dataflow import Ours
from benchmarks.training.trainers import Processes

OURS = ("pocl", "intel")
PEERS = ("pytorch", "tensorflow", "jax")
# One process and one device with two threads. They are for information, and no target's yardstick.
PLAIN = tuple(f"{name}-plain" for name in PEERS)

System = Ours | Processes


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def start(name: str, python: str, folder: Path) -> System:
    """`python` has the peers installed, and `folder` is empty."""
    if name in OURS:
        return Ours(name)
    arguments: list[list[object]] = [[] if name in PLAIN else ["two-devices"]]
    if name == "pytorch":
        rendezvous = (folder / "rendezvous").as_uri()
        arguments = [[rendezvous, rank, core] for rank, core in enumerate(cores())]
    environment = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    return Processes(python, f"training.on_{name.removesuffix('-plain')}", arguments, environment)
