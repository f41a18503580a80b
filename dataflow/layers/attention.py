"""Attention with several heads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from dataflow import dtypes, initializers
from dataflow.core.tensor import Tensor
from dataflow.layers.base import Layer, positive
from dataflow.layers.core import Affine, checked_rate, dropped_out
from dataflow.nn.attention import HEADS_FIRST, Attention
from dataflow.ops.arrays import expand_dims, reshape, transpose
from dataflow.ops.linalg import matmul
from dataflow.ops.math import cast
from dataflow.primitives.movement import sizes_of


class _Projection(Affine):
    """A dense layer whose kernel keeps the heads on an axis of their own."""

    def __init__(self, inputs: Sequence[int], outputs: Sequence[int], **kwargs: Any) -> None:
        super().__init__(None, **kwargs)
        self._inputs, self._outputs = inputs, outputs
        self._matrix = [math.prod(inputs), math.prod(outputs)]
        # As a matrix it has its true numbers of inputs and outputs, by which initialisers scale.
        draw = initializers.get(self.kernel_initializer)
        if isinstance(draw, initializers.variance_scaling | initializers.orthogonal):
            self.kernel_initializer = lambda shape, dtype: reshape(draw(self._matrix, dtype), shape)
        self.build(None)

    def build(self, input_shape: Any) -> None:
        self._add_weights([*self._inputs, *self._outputs], self._outputs)

    def call(self, inputs: Tensor) -> Tensor:
        leading = sizes_of(inputs)[: -len(self._inputs)]
        flat = reshape(self._floats(inputs), [*leading, self._matrix[0]])
        product = matmul(flat, reshape(self.kernel, self._matrix))
        # Added to the product as it is, the bias fuses with it.
        biased = product if self.bias is None else product + reshape(self.bias, [-1])
        return reshape(biased, [*leading, *self._outputs])


class MultiHeadAttention(Layer):
    """Lets each step of `query` look at the steps of `value`. Both are [batch, steps, features].

    Its weights are a kernel and a bias each for the query, the key, the value and the output. The
    first three kernels are [features, heads, size], and the last is [heads, size, features].
    """

    supports_masking = True

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: Any = 0.0,
        use_bias: bool = True,
        output_shape: int | Sequence[int] | None = None,
        *,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = positive("num_heads", num_heads)
        self.key_dim = positive("key_dim", key_dim)
        self.value_dim = self.key_dim if value_dim is None else positive("value_dim", value_dim)
        self.dropout, self.seed = checked_rate("dropout", dropout), seed
        self._output_shape = [output_shape] if isinstance(output_shape, int) else output_shape
        self._projections = {
            "use_bias": use_bias,
            "initializers": (kernel_initializer, bias_initializer),
            "regularizers": (kernel_regularizer, bias_regularizer),
            "dtype": self.dtype,
        }

    def build(self, query_shape: Any, value_shape: Any = None, key_shape: Any = None) -> None:
        value_shape = value_shape or query_shape
        shapes = query_shape, key_shape or value_shape, value_shape
        query, key, value = ([self._size_of(shape, -1, rank=3)] for shape in shapes)
        keys, values = [self.num_heads, self.key_dim], [self.num_heads, self.value_dim]
        common = {**self._projections, "trainable": self.trainable}
        self.query_dense = _Projection(query, keys, name="query", **common)
        self.key_dense = _Projection(key, keys, name="key", **common)
        self.value_dense = _Projection(value, values, name="value", **common)
        outputs = self._output_shape or query
        self.output_dense = _Projection(values, outputs, name="attention_output", **common)

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        attention_mask: Any = None,
        return_attention_scores: bool = False,
        training: Any = False,
        use_causal_mask: bool = False,
    ) -> Any:
        """`attention_mask` is true where a target may see a source: [batch, targets, sources].

        The other masks are [batch, steps]. With `use_causal_mask`, no step sees a later one. `key`
        is `value` unless given.
        """
        queries = transpose(self.query_dense(query) * self.key_dim**-0.5, HEADS_FIRST)
        keys = transpose(self.key_dense(value if key is None else key), HEADS_FIRST)
        values = transpose(self.value_dense(value), HEADS_FIRST)
        mask = None if attention_mask is None else cast(attention_mask, dtypes.bool)
        if mask is not None and mask._type.rank == 3:
            mask = expand_dims(mask, 1)
        for steps, gained in ((query_mask, -1), (value_mask, -2), (key_mask, -2)):
            if steps is not None:
                allowed = expand_dims(expand_dims(cast(steps, dtypes.bool), 1), gained)
                mask = allowed if mask is None else mask & allowed
        drop = partial(dropped_out, rate=self.dropout, training=training, seed=self.seed)
        drops = training is not False and (isinstance(self.dropout, Tensor) or self.dropout)
        attention = Attention(use_causal_mask, dropout=drop if drops else None)
        attended = attention.apply(query=queries, key=keys, value=values, mask=mask)
        output = self.output_dense(transpose(attended.output, HEADS_FIRST))
        return (output, attended.weights) if return_attention_scores else output
