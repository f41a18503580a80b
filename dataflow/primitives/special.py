"""Functions of single elements that have no short formula, and that SciPy computes on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.dtypes import kind_of
from dataflow.primitives.base import Primitive, Sharding, broadcast_shardings, require_kinds


def _scipy(name: str, module: str = "special") -> Any:
    return getattr(import_module(f"scipy.{module}"), name)


def _gamma_slope(shape: np.ndarray, x: np.ndarray) -> np.ndarray:
    """How a gamma draw `x` moves with its shape, while its quantile stays the same."""
    step = 1e-4 * np.minimum(shape, np.sqrt(shape))
    lower, upper = (
        _scipy(tail)(shape + step, x) - _scipy(tail)(shape - step, x)
        for tail in ("gammainc", "gammaincc")
    )
    return np.where(x < shape, -lower, upper) / (2 * step * _scipy("gamma", "stats").pdf(x, shape))


def _beta_slope(x: np.ndarray, first: np.ndarray, total: np.ndarray) -> np.ndarray:
    """The same for a beta draw and its first shape, over `1 - x`. The two shapes add to `total`."""
    step, second = 1e-4 * np.minimum(first, np.sqrt(first)), total - first
    lower, upper = (
        _scipy(tail)(first + step, second, x) - _scipy(tail)(first - step, second, x)
        for tail in ("betainc", "betaincc")
    )
    density = _scipy("beta", "stats").pdf(x, first, second)
    return np.where(x < first / total, -lower, upper) / (2 * step * density * (1 - x))


def _quantile(distribution: str) -> Callable[..., np.ndarray]:
    return lambda *operands: np.maximum(_scipy(distribution, "stats").ppf(*operands), 0)


# Any other name is one of `scipy.special`.
_OTHERS: dict[str, Callable[..., np.ndarray]] = {
    "airy_ai": lambda x: _scipy("airy")(x)[0],
    "beta_slope": _beta_slope,
    "binomial_quantile": _quantile("binom"),
    "gamma_slope": _gamma_slope,
    "gcd": np.gcd,
    "poisson_quantile": _quantile("poisson"),
}


@dataclass(frozen=True)
class Special(Primitive):
    """Its operands broadcast, and its result has the type of the last. It has no gradient."""

    name: str

    host_only = True
    broadcasts = True

    @property
    def kind(self) -> str:
        return self.name

    def infer(self, *operands: TensorType) -> TensorType:
        for operand in operands:
            require_kinds("iuf", operand)
        return operands[-1].with_shape(shapes.broadcast(*(x.shape for x in operands)))

    def evaluate(self, *operands: np.ndarray) -> Any:
        wide = (x.astype(np.float64) if kind_of(x.dtype) == "f" else x for x in operands)
        return (_OTHERS.get(self.name) or _scipy(self.name))(*wide)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 200 * result.size

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return broadcast_shardings(result, *operands)
