"""PyTorch's private names, in one place, so that a new version is checked in one place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import DispatchKey
from torch._decomp import decomposition_table as decomposition_table
from torch._decomp.decompositions import (
    upsample_compute_output_size as upsample_compute_output_size,
)
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves


def symbolic_function(name: str) -> object:
    """The form of one of `math`'s functions that a trace of symbolic floats holds."""
    return getattr(torch, f"_sym_{name}")


@contextmanager
def python_kernel(operator: Any, kernel: Callable[..., Any]) -> Iterator[None]:
    """Give the Python dispatcher this definition of an operator, above autograd.

    PyTorch's own runs where it gives NotImplemented, and under the transforms of `torch.func`.
    """

    def define(*arguments: Any, **keywords: Any) -> Any:
        if not torch._C._are_functorch_transforms_active():
            result = kernel(*arguments, **keywords)
            if result is not NotImplemented:
                return result
        own = before.get(DispatchKey.Autograd) or partial(operator._op_dk, composite)
        return own(*arguments, **keywords)

    before, composite = operator.py_kernels, DispatchKey.CompositeImplicitAutograd
    try:
        operator.py_kernels = before | {DispatchKey.AutogradCPU: define, composite: define}
        operator._dispatch_cache.clear()
        yield
    finally:
        operator.py_kernels = before
        operator._dispatch_cache.clear()


@contextmanager
def masks_unexamined() -> Iterator[None]:
    """Stop nn.Transformer from reading a mask to see if it is causal, which is only a hint."""
    module = torch.nn.modules.transformer
    examine = module._detect_is_causal_mask
    try:
        module._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
        yield
    finally:
        module._detect_is_causal_mask = examine


def is_composite(operator: torch._ops.OperatorBase) -> bool:
    """Whether PyTorch itself always writes it in other operators, before autograd sees it."""
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    name, has_kernel = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, torch._C.DispatchKey.CompositeImplicitAutograd)
        and not has_kernel(name, torch._C.DispatchKey.CPU)
    )
