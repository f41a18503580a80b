"""Operators that read images at other positions: `grid_sample`, and padding by an image's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.image.interpolation import folded_in
from dataflow.image.sampling import mapped_grid, sampled
from dataflow.ops.indexing.positions import counted
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import sizes_of
from dataflow.torch.ops.nn.gradients import applied, pulled_back
from dataflow.torch.ops.nn.spatial import on_images
from dataflow.torch.registry import Call, converts


def _at_grid(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    how = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return sampled(x, grid, *how, align_corners)


@converts("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")
def grid_sample(call: Call, x: Tensor, grid: Tensor, *how: Any) -> Tensor:
    return applied(_at_grid, x, grid, *how)


@converts("grid_sampler_2d_backward", "grid_sampler_3d_backward")
@converts("_grid_sampler_2d_cpu_fallback_backward")
def grid_sample_backward(call: Call, grad: Tensor, x: Tensor, grid: Tensor, *how: Any) -> Any:
    return pulled_back(_at_grid, x, grid, *how[:3], grads=[grad], wanted=[True, True])


@converts("affine_grid_generator")
def affine_grid(call: Call, theta: Tensor, shape: Sequence[Size], align_corners: bool) -> Tensor:
    return mapped_grid(theta, shape[2:], align_corners, lone_corner=0)


def _padded(x: Tensor, amounts: Sequence[Size], mode: str) -> Tensor:
    """The amounts come in pairs from the last axis. One that is negative cuts."""
    rank = len(amounts) // 2

    def padded(images: Tensor) -> Tensor:
        for axis, before, after in zip(
            range(rank, 0, -1), amounts[::2], amounts[1::2], strict=True
        ):
            size = sizes_of(images)[axis]
            positions = folded_in(counted(before + size + after, -before), size, mode)
            images = Gather(axis)(images, positions)
        return images

    return on_images(x, rank, padded)


_PADS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in "123"]


def _padding_mode(call: Call) -> str:
    return "reflect" if "reflection" in str(call.node.target) else "edge"


@converts(*_PADS)
def pad(call: Call, x: Tensor, amounts: Sequence[Size]) -> Tensor:
    return applied(_padded, x, amounts, _padding_mode(call))


@converts(*(f"{name}_backward" for name in _PADS))
def pad_backward(call: Call, grad: Tensor, x: Tensor, amounts: Sequence[Size]) -> Any:
    return pulled_back(_padded, x, amounts, _padding_mode(call), grads=[grad])[0]
