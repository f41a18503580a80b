"""Chooses the generator for a kernel, by the one primitive in it that needs loops of its own."""

from __future__ import annotations

import importlib

from dataflow.errors import UnimplementedError
from placement.kernel import CONTRACTIONS, Kernel
from workers.kernels.source import Stage, Target


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    if any(isinstance(step.primitive, CONTRACTIONS) for step in kernel.body):
        return tuple(
            importlib.import_module("workers.kernels.contraction").generate(kernel, target)
        )
    raise UnimplementedError("There is no such kernel.")
