"""Our own decompositions, for the operators that PyTorch has none for. They are traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dataflow.errors import UnimplementedError
from dataflow.torch.registry import decomposes


@decomposes("_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _lengths(a.unsqueeze(-2) - b.unsqueeze(-3), p)


def _lengths(gaps: Tensor, p: float) -> Tensor:
    # PyTorch refuses the largest of an empty tensor along a negative axis, however long that is.
    return torch.linalg.vector_norm(gaps, p, gaps.dim() - 1) if gaps.shape[-1] else gaps.sum(-1)


def _pulls(grad: Tensor, gaps: Tensor, p: float, distances: Tensor) -> Tensor:
    """The gradient of each distance for the gap that it is the norm of."""
    distances = distances.unsqueeze(-1)
    if p == math.inf:
        size = (gaps.abs() == distances).to(gaps.dtype)
    else:
        size = torch.where(gaps == 0, 0, (gaps.abs() / distances) ** (p - 1)) * (p != 0)
    return grad.unsqueeze(-1) * gaps.sign() * size


@decomposes("_cdist_backward")
def cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    return _pulls(grad, a.unsqueeze(-2) - b.unsqueeze(-3), p, distances).sum(-2)


def _pairs(x: Tensor) -> Sequence[Tensor]:
    return torch.triu_indices(x.shape[0], x.shape[0], 1).unbind()


@decomposes("_pdist_forward")
def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = _pairs(x)
    return _lengths(x[first] - x[second], p)


@decomposes("_pdist_backward")
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    first, second = _pairs(x)
    pulls = _pulls(grad, x[first] - x[second], p, distances)
    return torch.zeros_like(x).index_add(0, first, pulls).index_add(0, second, pulls, alpha=-1)


@decomposes("_trilinear")
def trilinear(*arguments: Any) -> Tensor:
    """Three tensors, the axes that each lacks, and those that are summed."""
    tensors, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    labels = [chr(ord("a") + axis) for axis in range(tensors[0].dim() + len(lacking[0]))]

    def without(axes: Sequence[int]) -> str:
        gone = {axis % len(labels) for axis in axes}
        return "".join(label for axis, label in enumerate(labels) if axis not in gone)

    return torch.einsum(f"{','.join(map(without, lacking))}->{without(summed)}", *tensors)


@decomposes("linalg_pinv.atol_rtol_tensor")
def pinv(
    x: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    if not x.numel():
        return x.mH.clone()
    u, values, vh = torch.linalg.svd(x.tril() + x.tril(-1).mH if hermitian else x, False)
    atol = values.new_zeros(()) if atol is None else atol
    if rtol is None:
        rtol = (atol <= 0) * (torch.finfo(values.dtype).eps * torch.sym_max(*x.shape[-2:]))
    cutoff = torch.maximum(atol.unsqueeze(-1), rtol.unsqueeze(-1) * values[..., :1])
    return (vh.mH * torch.where(values > cutoff, 1 / values, 0).unsqueeze(-2)) @ u.mH


@decomposes("linalg_lstsq")
def least_squares(
    a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    """The driver decides which of the residuals, the rank and the singular values are given."""
    driver, is_tall = (driver or "gelsy").lower(), a.shape[-2] > a.shape[-1]
    if is_tall and driver in ("gelsd", "gelss"):
        raise UnimplementedError(
            f"With the driver {driver}, the residuals' shape depends on the data. Leave it out."
        )
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    columns, nothing = b.unsqueeze(-1) if is_vector else b, a.new_empty(0)
    x = torch.linalg.pinv(a, rtol=0.0 if driver == "gels" else rcond) @ columns
    solution = x.squeeze(-1) if is_vector else x
    if driver == "gels":
        residuals = (a @ x - columns).square().sum(-2) if is_tall else nothing
        return solution, residuals, nothing.long(), nothing
    rank = torch.linalg.matrix_rank(a, rtol=rcond)
    return solution, nothing, rank, nothing if driver == "gelsy" else torch.linalg.svdvals(a)


@decomposes("resize")
def resize(x: Tensor, sizes: Sequence[int], *, memory_format: Any = None) -> Any:
    if memory_format not in (None, torch.contiguous_format) or not x.is_contiguous():
        return NotImplemented
    spare = math.prod(sizes) - x.numel()
    return torch.nn.functional.pad(x.flatten(), (0, spare)).view(sizes)


@decomposes("_sample_dirichlet")
def dirichlet(concentration: Tensor, generator: Any = None) -> Tensor:
    draws = torch.ops.aten._standard_gamma(concentration, generator)
    limits = torch.finfo(draws.dtype)
    return (draws / draws.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)


@decomposes("rrelu_with_noise_functional")
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2), noise
    slopes = torch.where(x <= 0, torch.ops.aten.uniform(x, lower, upper, generator=generator), 1)
    return x * slopes, slopes


# PyTorch infers the wrong shape for these along a negative axis.
@decomposes("unique_dim")
def unique_dim(x: Tensor, dim: int, *options: Any) -> Any:
    return torch.ops.aten.unique_dim(x, dim + x.dim(), *options) if dim < 0 else NotImplemented


@decomposes("unique_consecutive")
def unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    if dim is None or dim >= 0:
        return NotImplemented
    return torch.ops.aten.unique_consecutive(x, inverse, counts, dim + x.dim())


@decomposes("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return grad.masked_fill(x.abs() <= limit, 0)


@decomposes("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    norms, unit = norms.view(length.shape), direction / norms.view(length.shape)
    for_length = (grad * unit).sum_to_size(length.shape)
    return (grad - unit * for_length) * (length / norms), for_length


@decomposes("_grouped_mm")
def grouped_mm(
    a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """The groups' sizes are data, so each group's product takes all rows, and masks the rest."""
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if ends is None:
        return a @ b
    places = torch.arange(b.shape[-1] if a.dim() == 3 else a.shape[b.dim() == 2])
    starts = torch.nn.functional.pad(ends, (1, -1))
    is_own = (places >= starts[:, None]) & (places < ends[:, None])
    if b.dim() == 3:
        return torch.where(is_own[:, :, None], a @ b, 0).sum(0)
    if a.dim() == 3:
        return torch.where(is_own[:, None], a @ b, 0).sum(0)
    return torch.where(is_own[:, None], a, 0) @ torch.where(is_own[:, :, None], b, 0)


@decomposes("allclose")
def allclose(a: Tensor, b: Tensor, *tolerances: Any) -> bool:
    return bool(torch.isclose(a, b, *tolerances).all())


@decomposes("_reshape_copy")
def reshape_copy(x: Tensor, sizes: Sequence[int]) -> Tensor:
    return x.reshape(sizes).clone()


@decomposes("linalg__powsum")
def sum_of_powers(
    x: Tensor, order: float = 2, dims: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return (x.to(dtype).abs() ** order).sum(dims, keepdim)


def _window(name: str, shape: Callable[..., Tensor]) -> None:
    """`shape` takes positions from -1 to 1."""

    @decomposes(f"{name}_window")
    def window(length: int, periodic: bool = True, *settings: float, **options: Any) -> Tensor:
        dtype = options.get("dtype") or torch.get_default_dtype()
        if length <= 1:
            return torch.ones(length, dtype=dtype)
        return shape(torch.linspace(-1, 1, length + periodic, dtype=dtype)[:length], *settings)


_window("bartlett", lambda x: 1 - x.abs())
_window("blackman", lambda x: 0.42 + 0.5 * (math.pi * x).cos() + 0.08 * (2 * math.pi * x).cos())
_window("hamming", lambda x, alpha=0.54, beta=0.46: alpha + beta * (math.pi * x).cos())
_window("kaiser", lambda x, beta=12.0: (beta * (1 - x * x).sqrt()).i0() / x.new_full((), beta).i0())


@decomposes("fft_fftfreq")
def frequencies(count: int, spacing: float = 1.0, **options: Any) -> Tensor:
    steps = (torch.arange(count) + count // 2) % count - count // 2
    return steps.to(options.get("dtype") or torch.get_default_dtype()) / (count * spacing)


@decomposes("fft_rfftfreq")
def real_frequencies(count: int, spacing: float = 1.0, **options: Any) -> Tensor:
    steps = torch.arange(count // 2 + 1, dtype=options.get("dtype") or torch.get_default_dtype())
    return steps / (count * spacing)
