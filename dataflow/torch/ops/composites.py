"""Catches the operators that PyTorch would break up, or give a CPU's form, before a trace saw them.

The replacements go in PyTorch's Python dispatcher. That is off outside a trace, and it also holds
inside `backward` and inside PyTorch's own functions, where a `TorchFunctionMode` does not.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dataflow.errors import UnimplementedError
from dataflow.torch import internals
from dataflow.torch.guards.code import users_line
from dataflow.torch.ops.nn import attention, ctc, interpolation, packing, recurrent, transformer
from dataflow.torch.symbols import fixed

# It takes an operator's arguments, and may give NotImplemented to leave the call to PyTorch.
Kernel = Callable[..., Any]

# The operators' kernels belong to the process, so one thread at a time may replace them.
_REPLACING = threading.RLock()


@contextmanager
def keep_whole() -> Iterator[None]:
    """Trace within it. It changes no value that the traced function computes."""
    with _REPLACING, ExitStack() as undo:
        for operator, kernel in _replacements().items():
            undo.enter_context(internals.python_kernel(operator, kernel))
        for owner, name, value in _attributes():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        # The fast paths of nn.MultiheadAttention and nn.Transformer are one CPU kernel each.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        # The attention that is left to PyTorch then takes the plain formula.
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        undo.enter_context(internals.enable_python_dispatcher())
        yield


def _attributes() -> list[tuple[Any, str, Any]]:
    """What is replaced in Python, since the dispatcher would come too late."""
    encoder = torch.nn.TransformerEncoder
    forward = transformer.blanking_padding(
        encoder.forward, torch.backends.mha.get_fastpath_enabled()
    )
    return [
        (encoder, "forward", forward),
        (*internals.CAUSAL_MASK_TEST, transformer.is_said_to_be_causal),
        # Its schema would fix the length.
        (*internals.PAD_PACKED_SEQUENCE, packing.unpack),
    ]


@cache
def _replacements() -> dict[Any, Kernel]:
    aten = torch.ops.aten
    table: dict[Any, Kernel] = {
        aten.scaled_dot_product_attention.default: attention.scaled_dot_product_attention,
        aten.instance_norm.default: _instance_norm,
        **dict.fromkeys((aten.conv3d.default, aten.conv3d.padding), _fix_depth),
        aten.conv_transpose3d.input: _fix_depth,
        aten.adaptive_avg_pool2d.default: _global_mean,
        aten.fractional_max_pool3d_backward.default: _unpooled_volumes,
        aten.ctc_loss.Tensor: ctc.ctc_loss,
        aten.ctc_loss.IntList: ctc.ctc_loss,
        aten._pack_padded_sequence.default: packing.pack,
        aten.embedding_sparse_backward.default: _refuse_sparse,
        **dict.fromkeys((aten.embedding_bag.default, aten.embedding_bag.padding_idx), _dense_bag),
    }
    for cell in recurrent.CELLS:
        table[getattr(aten, cell).input] = partial(recurrent.layers, cell)
        table[getattr(aten, cell).data] = partial(packing.layers, cell)
    for name in (*interpolation.NEAREST, *interpolation.SMOOTH):
        # Older versions lack Lanczos's kernel.
        if packet := getattr(aten, name, None):
            table[packet.default] = partial(interpolation.to_sizes, name)
            table[packet.vec] = partial(interpolation.by_sizes_or_scales, name)
    return table


def _refuse_sparse(*arguments: Any) -> NoReturn:
    file, line = users_line()
    problem = "A table's gradient is sparse. Give the embedding `sparse=False`."
    raise UnimplementedError(f"{file}:{line}: {problem}")


def _dense_bag(table: torch.Tensor, *others: Any) -> Any:
    is_sparse = len(others) > 4 and others[4]
    if is_sparse and table.requires_grad and torch.is_grad_enabled():
        _refuse_sparse()
    return NotImplemented


def _instance_norm(x: torch.Tensor, weight: Any, bias: Any, *others: Any) -> Any:
    """PyTorch's form folds the batch into the channels, which would undo the images' layout."""
    mean, variance, uses_batch, _, epsilon, _ = others
    if mean is not None or variance is not None or not uses_batch:
        return NotImplemented
    return torch.group_norm(x, int(x.shape[1]), weight, bias, epsilon)


def _global_mean(x: torch.Tensor, sizes: Sequence[Any]) -> Any:
    """PyTorch's form sets its result's strides, and the gradient of that is a gather."""
    is_global = x.dim() in (3, 4) and len(sizes) == 2 and all(fixed(size) == 1 for size in sizes)
    return x.mean((-2, -1), keepdim=True) if is_global else NotImplemented


def _unpooled_volumes(grad: torch.Tensor, x: torch.Tensor, *others: Any) -> torch.Tensor:
    """PyTorch has no rule for this operator's shape."""
    flat = x.new_zeros(x.shape).flatten(-3)
    return flat.scatter_add(-1, others[-1].flatten(-3), grad.flatten(-3)).view(x.shape)


def _fix_depth(x: torch.Tensor, filters: torch.Tensor, *others: Any) -> Any:
    """We convolve volumes by a tap of the depth at a time, so that size is fixed for a trace."""
    if filters.dim() == 5:
        int(filters.shape[2])
    return NotImplemented
