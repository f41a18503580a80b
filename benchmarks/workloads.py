"""The models and data of the training benchmark. Every system starts from these arrays."""

import itertools
import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Workload:
    """Convolutions (3×3 SAME, ReLU, 2×2 max-pool) on 28×28×1 images, then dense layers."""

    batch: int
    channels: tuple[int, ...]
    widths: tuple[int, ...]

    def parameters(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each layer's weights and bias. Filters are [height, width, in, out]."""
        depths = (1, *self.channels)
        sizes = ((28 >> len(self.channels)) ** 2 * depths[-1], *self.widths)
        shapes = [(3, 3, *pair) for pair in itertools.pairwise(depths)]
        shapes += itertools.pairwise(sizes)
        rng = np.random.default_rng(0)
        return [
            (
                np.float32(rng.normal(size=shape) / math.sqrt(math.prod(shape[:-1]))),
                np.zeros(shape[-1], np.float32),
            )
            for shape in shapes
        ]

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(1)
        return [
            (rng.random((self.batch, 28, 28, 1), np.float32), rng.integers(10, size=self.batch))
            for _ in range(16)
        ]


WORKLOADS = {
    "mlp": Workload(100, (), (200, 100, 60, 30, 10)),
    "wide": Workload(512, (), (1024, 1024, 10)),
    "cnn": Workload(128, (32, 64), (128, 10)),
    "cnn-odd": Workload(118, (27, 53), (111, 10)),
}
WARM_UP, STEPS = 10, 60
