"""Dense layers, embeddings, dropout, and layers that only reshape or wrap."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from dataflow import dtypes, nn
from dataflow.core.shapes import as_shape
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.layers import activations
from dataflow.layers.base import Layer, by_phase, positive
from dataflow.layers.masks import mask_of, with_mask
from dataflow.nn.logits import Logits
from dataflow.ops.arrays import expand_dims, reshape, tile, transpose
from dataflow.ops.creation import convert_to_tensor, placeholder
from dataflow.ops.linalg import matmul
from dataflow.ops.math import cast, not_equal, where_v2
from dataflow.ops.reductions import reduce_any
from dataflow.primitives.movement import sizes_of


def Input(
    shape: Sequence[int | None],
    batch_size: int | None = None,
    dtype: Any = None,
    *,
    name: str | None = None,
) -> Tensor:
    """A placeholder for batches whose rows have this shape. It is float32 unless told otherwise."""
    return placeholder(dtype or dtypes.float32, [batch_size, *as_shape(shape)], name or "input")


class Affine(Layer):
    """A kernel, a bias and an activation. Each pair is the kernel's and then the bias's."""

    def __init__(
        self,
        activation: Any,
        use_bias: bool,
        initializers: tuple[Any, Any],
        regularizers: tuple[Any, Any],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.activation, self.use_bias = activations.resolved(activation), use_bias
        self.kernel_initializer, self.bias_initializer = initializers
        self.kernel_regularizer, self.bias_regularizer = regularizers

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
    """`activation(inputs @ kernel + bias)` over the last axis. The kernel is [inputs, units]."""

    supports_masking = True

    def __init__(
        self,
        units: int,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        pairs = (kernel_initializer, bias_initializer), (kernel_regularizer, bias_regularizer)
        super().__init__(activation, use_bias, *pairs, **kwargs)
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
    """Looks up rows of an [input_dim, output_dim] table, whose gradient is sparse.

    With `mask_zero`, id 0 is padding, which the layers, losses and metrics after it leave out.
    """

    _casts = False

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        *,
        mask_zero: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.input_dim = positive("input_dim", input_dim)
        self.output_dim = positive("output_dim", output_dim)
        self.embeddings_initializer = embeddings_initializer
        self.embeddings_regularizer = embeddings_regularizer
        self.mask_zero = mask_zero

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

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return not_equal(inputs, 0) if self.mask_zero else None


class Masking(Layer):
    """Masks, and zeroes, each step whose features all equal `mask_value`."""

    def __init__(self, mask_value: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mask_value = mask_value

    def call(self, inputs: Tensor) -> Tensor:
        mask = self.compute_mask(inputs)
        return with_mask(where_v2(mask[..., None], inputs, 0), mask)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return reduce_any(not_equal(inputs, self.mask_value), -1)


class Dropout(Layer):
    """In training, zeroes each element with probability `rate` and scales up the rest."""

    supports_masking, _casts = True, False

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

    supports_masking = True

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


class RepeatVector(Layer):
    """Repeats each row of [batch, features] as `n` steps."""

    _casts = False

    def __init__(self, n: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.n = positive("n", n)

    def call(self, inputs: Tensor) -> Tensor:
        return tile(expand_dims(inputs, 1), [1, self.n, 1])


class TimeDistributed(Layer):
    """Applies one layer to each step of [batch, steps, ...], in a single call on all the steps."""

    supports_masking, _casts = True, False

    def __init__(self, layer: Layer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(layer, Layer):
            raise BadValueError(f"It takes a layer, not {layer!r:.80}.")
        self.layer = layer

    def call(self, inputs: Tensor) -> Tensor:
        if inputs._type.rank < 3:
            raise BadValueError(f"'{self.name}' takes [batch, steps, ...], not {inputs._type}.")
        batch, steps, *rest = sizes_of(inputs)
        merged = reshape(inputs, [batch * steps, *rest])
        if (mask := mask_of(inputs)) is not None:
            with_mask(merged, reshape(mask, [batch * steps, *sizes_of(mask)[2:]]))
        result = self.layer(merged)
        return Logits.through(lambda x: reshape(x, [batch, steps, *sizes_of(x)[1:]]), result)
