"""Dense layers, embeddings, dropout, and layers that only reshape or combine."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ClassVar

from dataflow import dtypes, nn
from dataflow.errors import BadValueError
from dataflow.layers import activations
from dataflow.layers.base import Layer, by_phase, positive
from dataflow.ops.arrays import concat, expand_dims, reshape, transpose
from dataflow.ops.creation import convert_to_tensor, placeholder
from dataflow.ops.linalg import matmul
from dataflow.ops.math import cast
from dataflow.primitives.movement import sizes_of
from dataflow.tensor import Tensor


def Input(
    shape: Sequence[int | None],
    batch_size: int | None = None,
    dtype: Any = None,
    *,
    name: str | None = None,
) -> Tensor:
    """A placeholder for batches whose rows have this shape. It is float32 unless told otherwise."""
    return placeholder(dtype or dtypes.float32, [batch_size, *shape], name or "input")


class Affine(Layer):
    """A kernel, a bias and an activation."""

    def __init__(
        self,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.activation, self.use_bias = activations.resolved(activation), use_bias
        self.kernel_initializer, self.bias_initializer = kernel_initializer, bias_initializer
        self.kernel_regularizer, self.bias_regularizer = kernel_regularizer, bias_regularizer

    def _add_weights(self, kernel: Sequence[int], bias: Sequence[int]) -> None:
        self.kernel = self.add_weight(
            kernel, self.kernel_initializer, regularizer=self.kernel_regularizer, name="kernel"
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                bias, self.bias_initializer, regularizer=self.bias_regularizer, name="bias"
            )

    def _biased(self, x: Tensor) -> Tensor:
        return x if self.bias is None else x + self.bias


class Dense(Affine):
    """`activation(inputs @ kernel + bias)` over the last axis. The kernel is [inputs, units].

    It also takes `kernel_regularizer` and `bias_regularizer`.
    """

    def __init__(
        self,
        units: int,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        **kwargs: Any,
    ) -> None:
        super().__init__(activation, use_bias, kernel_initializer, bias_initializer, **kwargs)
        self.units = positive("units", units)

    def build(self, input_shape: Any) -> None:
        self._add_weights([self._size_of(input_shape, -1), self.units], [self.units])

    def call(self, inputs: Tensor) -> Tensor:
        x = self._floats(inputs)
        if x.shape.rank == 1:
            raise BadValueError(
                f"'{self.name}' takes [batch, ..., features], but its input is {x._type}. "
                "For one feature, add an axis: x[:, None]."
            )
        return self.activation(self._biased(matmul(x, self.kernel)))


class Embedding(Layer):
    """Looks up rows of an [input_dim, output_dim] table, whose gradient is sparse."""

    _casts = False

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.input_dim = positive("input_dim", input_dim)
        self.output_dim = positive("output_dim", output_dim)
        self.embeddings_initializer = embeddings_initializer
        self.embeddings_regularizer = embeddings_regularizer

    def build(self, input_shape: Any = None) -> None:
        self.embeddings = self.add_weight(
            [self.input_dim, self.output_dim],
            self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            name="embeddings",
        )

    def call(self, inputs: Tensor) -> Tensor:
        ids = convert_to_tensor(inputs)
        ids = ids if ids.dtype.is_integer else cast(ids, dtypes.int32)
        return nn.embedding_lookup(self.embeddings, ids)


class Dropout(Layer):
    """In training, zeroes each element with probability `rate` and scales up the rest."""

    _casts = False

    def __init__(
        self, rate: Any, noise_shape: Any = None, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.rate, self.noise_shape, self.seed = checked_rate("rate", rate), noise_shape, seed

    def call(self, inputs: Tensor, training: Any = False) -> Tensor:
        return dropped_out(inputs, self.rate, training, self.noise_shape, self.seed)


def checked_rate(argument: str, rate: Any) -> Any:
    if not isinstance(rate, Tensor) and not 0 <= rate < 1:
        raise BadValueError(f"`{argument}` is a share in [0, 1), not {rate}.")
    return rate


def dropped_out(
    x: Tensor, rate: Any, training: Any, noise_shape: Any = None, seed: int | None = None
) -> Tensor:
    if not isinstance(rate, Tensor) and rate == 0:
        return x
    return by_phase(
        training, lambda: nn.dropout(x, noise_shape=noise_shape, seed=seed, rate=rate), lambda: x
    )


class Flatten(Layer):
    """Makes each row a vector."""

    _casts = False

    def call(self, inputs: Tensor) -> Tensor:
        rows, *rest = sizes_of(inputs)
        return reshape(inputs, [rows, math.prod(rest)])


class Reshape(Layer):
    """Gives each row `target_shape`, in which one size may be -1."""

    _casts = False

    def __init__(self, target_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_shape = tuple(target_shape)

    def call(self, inputs: Tensor) -> Tensor:
        rows, *rest = sizes_of(inputs)
        given = math.prod(size for size in self.target_shape if size != -1)
        sizes = [math.prod(rest) // given if size == -1 else size for size in self.target_shape]
        if all(isinstance(size, int) for size in rest) and math.prod(rest) != math.prod(sizes):
            raise BadValueError(f"'{self.name}' cannot make rows of {rest} {self.target_shape}.")
        return reshape(inputs, [rows, *sizes])


class Permute(Layer):
    """Reorders each row's axes. They count from 1, as the batch is axis 0."""

    _casts = False

    def __init__(self, dims: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dims = tuple(dims)

    def call(self, inputs: Tensor) -> Tensor:
        return transpose(inputs, [0, *self.dims])


class Rescaling(Layer):
    """`inputs * scale + offset`, as floats. With it, images can be fed as bytes."""

    def __init__(self, scale: Any, offset: Any = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale, self.offset = scale, offset

    def call(self, inputs: Tensor) -> Tensor:
        return self._floats(inputs) * self.scale + self.offset


class Lambda(Layer):
    """Applies any function of tensors that has no weights."""

    _casts = False

    def __init__(self, function: Callable[[Any], Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.function = function

    def call(self, inputs: Any) -> Any:
        return self.function(inputs)


class _Merge(Layer):
    _casts: ClassVar[bool] = False

    def _parts(self, inputs: Any) -> list[Tensor]:
        if not isinstance(inputs, list | tuple) or not inputs:
            raise BadValueError(f"'{self.name}' takes a list of tensors, not {inputs!r:.80}.")
        return [convert_to_tensor(x) for x in inputs]

    def _lined_up(self, inputs: Any) -> list[Tensor]:
        """One of lower rank gains axes after its first, so that rows meet rows."""
        parts = self._parts(inputs)
        rank = max(x._type.rank for x in parts)
        gaps = [[1] * (rank - x._type.rank) if x._type.rank else [] for x in parts]
        return [reduce(expand_dims, gap, x) for gap, x in zip(gaps, parts, strict=True)]


class Add(_Merge):
    """The sum of a list of tensors."""

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return reduce(lambda a, b: a + b, self._lined_up(inputs))


class Multiply(_Merge):
    """The elementwise product of a list of tensors."""

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return reduce(lambda a, b: a * b, self._lined_up(inputs))


class Concatenate(_Merge):
    """Joins a list of tensors along an axis."""

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return concat(self._parts(inputs), self.axis)
