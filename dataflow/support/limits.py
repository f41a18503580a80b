"""How large an input may be. docs/limits.md states each limit, and a test holds it to these.

A limit may be raised in a later release, but never lowered.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dataflow.errors import BadValueError

if TYPE_CHECKING:
    from dataflow.core.shapes import TensorType


class LimitError(BadValueError):
    """An input is past a limit. It may be sound otherwise, so no reader calls it damaged."""


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def check(self, found: int, subject: object) -> None:
        if found > self.most:
            raise self.passed_by(subject)

    def passed_by(self, subject: object) -> LimitError:
        return LimitError(f"{subject} is past the limit of {self.most:,} {self.unit}.")


OPS = Limit(5_000_000, "ops in a graph")
# Parts of NumPy take no more.
RANK = Limit(32, "axes in a tensor")
# Far above any memory, since a tensor inside a fused kernel takes none, and far below where a
# 64-bit offset or a sum of sizes would overflow.
TENSOR_BYTES = Limit(1 << 48, "bytes in a tensor")
# Planning keeps a table of every pair.
DEVICES = Limit(2048, "devices")
# Both are walked by recursion, for which Python allows a thousand frames.
NESTING = Limit(64, "levels of lists, tuples and dicts")
CONTROL_FLOW = Limit(64, "levels of branches and loops")

# Kernels are otherwise 64-bit, but count these in 32 bits, and so do GPUs' drivers.
IMAGE_SIDE = Limit((1 << 30) - 1, "pixels along a side")
FILTER_WEIGHTS = Limit((1 << 30) - 1, "weights for each output")
SORTED = Limit((1 << 31) - 1, "elements in a sorted row")
GPU_WORK_ITEMS = Limit((1 << 31) - 1, "work-items in a launch")

JSON_BYTES = Limit(1 << 30, "bytes of JSON")
# safetensors reads no longer a header.
CHECKPOINT_HEADER = Limit(100_000_000, "bytes in a checkpoint's header")
IDX_BYTES = Limit(1 << 36, "bytes in an IDX file")
# Pillow refuses a little more.
PIXELS = Limit(175_000_000, "pixels in an image")
LINE = Limit(1 << 28, "characters in a line")
FIELD = Limit(1 << 24, "characters in a CSV field")
# They are made dense while loading, so a small file could otherwise ask for any memory.
ONNX_SPARSE_BYTES = Limit(1 << 30, "bytes in an ONNX model's sparse tensors")
# Such as the parts of a Split or the taps of an LRN. Each takes ops of its own.
ONNX_PARTS = Limit(1 << 14, "parts of one ONNX operator")


def check_type(type: TensorType) -> None:
    """Sizes that are unknown or zero count as one: NumPy must be able to describe the rest."""
    if shape := type.shape:
        if len(shape) > RANK.most:
            raise RANK.passed_by(f"A rank of {len(shape)}")
        nbytes = type.dtype.size
        for size in shape:
            nbytes *= size or 1
        if nbytes > TENSOR_BYTES.most:
            raise TENSOR_BYTES.passed_by(type)
