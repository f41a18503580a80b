"""Compares a layer and its gradients with PyTorch's, tracing it as `df.torch.function` does."""

import torch
from torch._subclasses import FakeTensor

from dataflow.torch.ops.composites import keep_whole
from tests.dataflow.torch.converting import check, with_gradients


def whole(function):
    """The function, under `keep_whole` when it is traced and as it is when it runs."""

    def either(*arguments):
        if not isinstance(arguments[0], FakeTensor):
            return function(*arguments)
        with keep_whole():
            return function(*arguments)

    return either


def check_layer(function, *arguments, **options):
    return check(
        whole(with_gradients(function)), *arguments, **{"rtol": 1e-4, "atol": 1e-4} | options
    )


def drawn(*shapes, seed=0):
    """A normal tensor for each tuple of sizes. Anything else stays as it is."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(x, generator=generator) if isinstance(x, tuple) else x for x in shapes]
