"""What is measured: sizes that fill a large GPU, and small ones for a CPU that stands in for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.kernels import Problem, layer, product
from benchmarks.training.workloads import WORKLOADS, Plain, ResNet, Transformer, Workload
from dataflow.primitives import elementwise
from dataflow.primitives.movement import Transpose
from dataflow.primitives.reduction import Reduce


@dataclass(frozen=True)
class Suite:
    """Each list starts with what matters most, in case the time runs out."""

    tuned_kinds: slice
    # Which of the blocks that fit the device are tried. The last ones build soonest.
    tuned_blocks: slice
    tuned_tiles: int | None  # None fills the device
    problems: tuple[Problem, ...]
    workloads: Mapping[str, Workload]
    # For how long each system's steps are timed.
    timed_seconds: float
    compiles_pytorch: bool


def _memory_bound(side: int) -> tuple[Problem, ...]:
    matrix = (side, side)
    return (
        Problem(f"add {side}²", elementwise.add, (matrix, matrix)),
        Problem(f"row sums {side}²", Reduce(elementwise.add, (1,)), (matrix,)),
        Problem(f"column sums {side}²", Reduce(elementwise.add, (0,)), (matrix,)),
        Problem(f"transpose {side}²", Transpose((1, 0)), (matrix,)),
    )


_FULL = Suite(
    tuned_kinds=slice(None),
    tuned_blocks=slice(None),
    tuned_tiles=None,
    problems=(
        product(4096, 4096, 4096),
        *layer(64, 56, 64, 64),
        # Each is 256 MiB, which no GPU's cache holds.
        *_memory_bound(8192),
        Problem("add 256, a launch", elementwise.add, ((256,), (256,))),
        product(8192, 768, 3072),
        product(8192, 3072, 768, "NT"),
        product(768, 8192, 768, "TN"),
        product(512, 64, 512, "NT", (192,)),
        product(1024, 1024, 1024),
        product(4095, 4095, 4095),
        product(2048, 16384, 2048),
        product(1, 8192, 8192),
        *layer(64, 28, 256, 256, stride=2),
        *layer(32, 56, 144, 144, groups=144),
    ),
    # At Adam's usual rate the large models' losses jump about, and no two systems would agree.
    workloads={
        "bert-base": Transformer(16, 512, 768, 12, 3072, 30522, depth=12, learning_rate=1e-5),
        "resnet-10": ResNet(128, 56, (64, 128, 256, 512), learning_rate=1e-4),
        "wide": Plain(4096, (), (4096, 4096, 4096), learning_rate=1e-5),
        "cnn": Plain(1024, (32, 64), (128,)),
        "mlp": WORKLOADS["mlp"],
    },
    timed_seconds=1,
    compiles_pytorch=True,
)
_SMALL = Suite(
    tuned_kinds=slice(1),
    tuned_blocks=slice(-2, None),
    tuned_tiles=1,
    problems=(product(40, 64, 36, "NT"), *layer(2, 8, 4, 8, stride=2), *_memory_bound(48)),
    workloads={"mlp": Plain(8, (), (16,))},
    timed_seconds=0.05,
    compiles_pytorch=False,
)
SUITES = {"full": _FULL, "small": _SMALL}
