"""Initial values for variables. Calling an initialiser with a shape and a type gives a tensor.

A layer or `get_variable` takes one of these, its name, or any function of a shape and a `dtype`.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.api.namespaces import publish
from dataflow.core.graph import get_default_graph
from dataflow.core.module import snake_case
from dataflow.core.shapes import as_shape, describe
from dataflow.core.tensor import Tensor
from dataflow.core.variables import global_variables_initializer as global_variables
from dataflow.core.variables import local_variables_initializer as local_variables
from dataflow.core.variables import variables_initializer as variables
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops import creation, random
from dataflow.primitives.elementwise import equal, select
from dataflow.primitives.sources import Iota

__all__ = [
    "Initializer",
    "constant",
    "get",
    "global_variables",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "lecun_normal",
    "lecun_uniform",
    "local_variables",
    "ones",
    "orthogonal",
    "random_normal",
    "random_uniform",
    "truncated_normal",
    "variables",
    "variance_scaling",
    "zeros",
]

# The standard deviation of a standard normal that is cut off at two.
_TRUNCATED_DEVIATION = 0.8796256610342398


class Initializer:
    """The base of the initialisers. `dtype` is the type that it gives unless asked for another."""

    def __init__(self, dtype: Any = dtypes.float32) -> None:
        self.dtype = dtypes.as_dtype(dtype)

    def __call__(self, shape: Any, dtype: Any = None, partition_info: Any = None) -> Tensor:
        """A tensor of this shape."""
        sizes = as_shape(shape)
        if sizes is None or None in sizes:
            raise BadValueError(f"An initialiser needs a fixed shape, not {describe(sizes)}.")
        return self._value(sizes, self.dtype if dtype is None else dtypes.as_dtype(dtype))

    def _value(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        raise TypeError("A subclass of Initializer defines __call__(shape, dtype=None).")


class zeros(Initializer):
    """All zeros."""

    def _value(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        return creation.zeros(shape, dtype)


class ones(Initializer):
    """All ones."""

    def _value(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        return creation.ones(shape, dtype)


class constant(Initializer):
    """One number everywhere, or as many as the variable has elements."""

    def __init__(self, value: Any = 0, dtype: Any = dtypes.float32) -> None:
        super().__init__(dtype)
        self.value = value

    def _value(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        return creation.constant(self.value, dtype, shape)


class random_uniform(Initializer):
    """Numbers in [minval, maxval). For floats `maxval` is 1 unless given."""

    def __init__(
        self,
        minval: Any = 0.0,
        maxval: Any = None,
        seed: int | None = None,
        dtype: Any = dtypes.float32,
    ) -> None:
        super().__init__(dtype)
        self.minval, self.maxval, self.seed = minval, maxval, seed

    def _value(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        return random.random_uniform(shape, self.minval, self.maxval, dtype, self.seed)


class random_normal(Initializer):
    """Normal numbers."""

    def __init__(
        self,
        mean: Any = 0.0,
        stddev: Any = 1.0,
        seed: int | None = None,
        dtype: Any = dtypes.float32,
    ) -> None:
        super().__init__(dtype)
        self.mean, self.stddev, self.seed = mean, stddev, seed

    def _value(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        return random.random_normal(shape, self.mean, self.stddev, dtype, self.seed)


class truncated_normal(random_normal):
    """Normal numbers within two deviations of the mean."""

    def _value(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        return random.truncated_normal(shape, self.mean, self.stddev, dtype, self.seed)


class variance_scaling(Initializer):
    """Numbers with a variance of `scale` over a weight's inputs, its outputs or their mean.

    `mode` is "fan_in", "fan_out" or "fan_avg". `distribution` is "truncated_normal" (also called
    "normal"), "untruncated_normal" or "uniform".
    """

    def __init__(
        self,
        scale: float = 1.0,
        mode: str = "fan_in",
        distribution: str = "truncated_normal",
        seed: int | None = None,
        dtype: Any = dtypes.float32,
    ) -> None:
        if not scale > 0:
            raise BadValueError(f"`scale` must be positive, not {scale}.")
        if mode not in ("fan_in", "fan_out", "fan_avg"):
            raise BadValueError(f"`mode` is 'fan_in', 'fan_out' or 'fan_avg', not {mode!r}.")
        if distribution not in ("truncated_normal", "normal", "untruncated_normal", "uniform"):
            raise BadValueError(
                "`distribution` is 'truncated_normal', 'untruncated_normal' or 'uniform', "
                f"not {distribution!r}."
            )
        super().__init__(dtype)
        self.scale, self.mode, self.distribution, self.seed = scale, mode, distribution, seed

    def _value(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        *window, inputs, outputs = shape if len(shape) > 1 else (math.prod(shape),) * 2
        fans = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}
        deviation = math.sqrt(self.scale / max(1, fans[self.mode] * math.prod(window)))
        if self.distribution == "uniform":
            limit = math.sqrt(3) * deviation
            return random.random_uniform(shape, -limit, limit, dtype, self.seed)
        if self.distribution == "untruncated_normal":
            return random.random_normal(shape, 0, deviation, dtype, self.seed)
        return random.truncated_normal(shape, 0, deviation / _TRUNCATED_DEVIATION, dtype, self.seed)


class _Preset(variance_scaling):
    _settings: tuple[float, str, str]

    def __init__(self, seed: int | None = None, *, dtype: Any = dtypes.float32) -> None:
        super().__init__(*self._settings, seed, dtype)


class _Glorot(_Preset):
    def __init__(self, seed: int | None = None, dtype: Any = dtypes.float32) -> None:
        super().__init__(seed, dtype=dtype)


class glorot_uniform(_Glorot):
    """Uniform, with a variance of 2 / (inputs + outputs). It is the default for weights."""

    _settings = (1.0, "fan_avg", "uniform")


class glorot_normal(_Glorot):
    """Truncated normal, with a variance of 2 / (inputs + outputs)."""

    _settings = (1.0, "fan_avg", "truncated_normal")


class he_uniform(_Preset):
    """Uniform, with a variance of 2 / inputs."""

    _settings = (2.0, "fan_in", "uniform")


class he_normal(_Preset):
    """Truncated normal, with a variance of 2 / inputs."""

    _settings = (2.0, "fan_in", "truncated_normal")


class lecun_uniform(_Preset):
    """Uniform, with a variance of 1 / inputs."""

    _settings = (1.0, "fan_in", "uniform")


class lecun_normal(_Preset):
    """Truncated normal, with a variance of 1 / inputs."""

    _settings = (1.0, "fan_in", "truncated_normal")


class orthogonal(Initializer):
    """`gain` times a random matrix with orthonormal rows or columns. The last axis is its columns.

    It is drawn while building, so initialising a variable again gives the same matrix.
    """

    def __init__(
        self, gain: float = 1.0, seed: int | None = None, dtype: Any = dtypes.float32
    ) -> None:
        super().__init__(dtype)
        self.gain, self.seed = gain, seed

    def _value(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        if len(shape) < 2:
            raise BadValueError(f"An orthogonal value needs two axes, not {describe(shape)}.")
        graph = get_default_graph()
        seed = graph._entropy if graph.seed is None and self.seed is None else graph.seed
        key = hashlib.sha256(f"{seed} {self.seed} {graph._unique_name('orthogonal')}".encode())
        rows, columns = math.prod(shape[:-1]), shape[-1]
        tall = (max(rows, columns), min(rows, columns))
        q, r = np.linalg.qr(np.random.default_rng(list(key.digest())).standard_normal(tall))
        # The factorisation favours some signs, and without them every matrix is equally likely.
        q *= np.sign(np.diag(r))
        return creation.constant(self.gain * (q.T if rows < columns else q), dtype, shape)


class identity(Initializer):
    """`gain` on the diagonal of a matrix, and zeros elsewhere."""

    def __init__(self, gain: float = 1.0, dtype: Any = dtypes.float32) -> None:
        super().__init__(dtype)
        self.gain = gain

    def _value(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Tensor:
        if len(shape) != 2:
            raise BadValueError(f"An identity is a matrix, not {describe(shape)}.")
        rows, columns = (
            get_default_graph()._add(Iota(dtypes.int64, shape, steps)) for steps in ((1, 0), (0, 1))
        )
        gain, zero = (creation.constant(np.float64(x), dtype) for x in (self.gain, 0))
        return select(equal(rows, columns), gain, zero)


_BY_NAME: dict[str, Callable[[], Initializer]] = {
    kind.__name__: kind
    for kind in (
        *(zeros, ones, orthogonal, identity, glorot_normal, glorot_uniform),
        *(he_normal, he_uniform, lecun_normal, lecun_uniform),
    )
}
# Names are Keras's way to ask, so these have its narrow defaults.
_BY_NAME["uniform"] = _BY_NAME["random_uniform"] = partial(random_uniform, -0.05, 0.05)
_BY_NAME["normal"] = _BY_NAME["random_normal"] = partial(random_normal, 0, 0.05)
_BY_NAME["truncated_normal"] = partial(truncated_normal, 0, 0.05)


def get(identifier: Any) -> Callable[..., Any]:
    """The initialiser that a name or a class stands for. Any other function is returned."""
    if isinstance(identifier, str):
        if snake_case(identifier) not in _BY_NAME:
            known = ", ".join(sorted(_BY_NAME))
            raise BadValueError(f"No initialiser is named {identifier!r}. There are {known}.")
        return _BY_NAME[snake_case(identifier)]()
    if not callable(identifier):
        raise BadTypeError(
            f"An initialiser is a name or a function of a shape, not {identifier!r:.80}. "
            "For given values use df.initializers.constant."
        )
    return identifier() if isinstance(identifier, type) else identifier


publish(__name__)
