"""Layers that normalise over the batch, or over each example."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from dataflow import dtypes, nn
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.errors import BadValueError, UnimplementedError
from dataflow.layers.base import Layer, by_phase
from dataflow.ops.arrays import expand_dims, reshape, size
from dataflow.ops.control import identity
from dataflow.ops.math import cast, where_v2
from dataflow.ops.precision import as_type, widened, working_type
from dataflow.ops.sizes import as_axes
from dataflow.train import wide_state
from dataflow.train.optimizer import beside
from dataflow.train.statistics import update_when_trained


class _Normalization(Layer):
    supports_masking = True

    def __init__(
        self,
        epsilon: float,
        center: bool,
        scale: bool,
        *,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.epsilon, self.center, self.scale = epsilon, center, scale
        self._gamma = gamma_initializer, gamma_regularizer
        self._beta = beta_initializer, beta_regularizer

    def _add_weights(self, shape: Sequence[int]) -> None:
        def weight(name: str, initializer: Any, regularizer: Any) -> Variable:
            return self.add_weight(shape, initializer, regularizer=regularizer, name=name)

        self.gamma = weight("gamma", *self._gamma) if self.scale else None
        self.beta = weight("beta", *self._beta) if self.center else None


class BatchNormalization(_Normalization):
    """Normalises each channel: in training by the whole batch, and otherwise by running statistics.

    Those move `1 - momentum` of the way to the batch's in each optimiser step that depends on this
    layer's output in training, and in no other run. A frozen layer always uses them as they are.
    """

    def __init__(
        self,
        axis: int = -1,
        momentum: Any = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        *,
        moving_mean_initializer: Any = "zeros",
        moving_variance_initializer: Any = "ones",
        **kwargs: Any,
    ) -> None:
        super().__init__(epsilon, center, scale, **kwargs)
        if not isinstance(momentum, Tensor) and not 0 <= momentum <= 1:
            raise BadValueError(f"`momentum` lies in [0, 1], but it is {momentum}.")
        self.axis, self.momentum = axis, momentum
        self._first_mean = moving_mean_initializer
        self._first_variance = moving_variance_initializer

    def build(self, input_shape: Any) -> None:
        shape = [self._size_of(input_shape, self.axis)]
        self._add_weights(shape)
        # A deviation of 256 has a variance that float16 cannot hold.
        dtype = working_type(self.dtype)

        def statistic(name: str, initializer: Any) -> Variable:
            kept = self.add_weight(shape, initializer, dtype, False, name=name)
            if dtype is not self.dtype:
                wide_state.mark(kept)
            return kept

        self.moving_mean = statistic("moving_mean", self._first_mean)
        self.moving_variance = statistic("moving_variance", self._first_variance)

    def call(self, inputs: Tensor, training: Any = False, mask: Any = None) -> Tensor:
        x, running = self._floats(inputs), (self.moving_mean, self.moving_variance)
        rank, training = x._type.rank, training if self.trainable else False
        axis = self.axis % rank
        others = [other for other in range(rank) if other != axis]
        moments = by_phase(training, lambda: _moments(widened(x), others, mask), lambda: running)
        trailing = [1] * (rank - 1 - axis)
        mean, variance, beta, gamma = [
            reshape(vector, [-1, *trailing]) if trailing and vector is not None else vector
            for vector in (*moments, self.beta, self.gamma)
        ]
        output = identity(nn.batch_normalization(x, mean, variance, beta, gamma, self.epsilon))
        if isinstance(training, Tensor) or training:
            if x.graph._scope.body is not None:
                raise UnimplementedError(
                    f"'{self.name}' cannot keep running statistics inside a loop's body or a "
                    "branch. To choose a mode in each run, pass the flag as its `training`."
                )
            track_moments(output, x, zip(running, moments, strict=True), self.momentum, training)
        return output


def track_moments(
    output: Tensor, x: Tensor, pairs: Iterable[tuple[Any, Tensor]], momentum: Any, training: Any
) -> None:
    """Move each variable towards its moment of the batch `x`, when a step trains on `output`."""
    writes = []
    # A traced function runs every write that it builds, and these are the optimiser's to run.
    with x.graph._within(program=None):
        # An empty batch has no moments.
        counts = cast(training, dtypes.bool) & (size(x, out_type=dtypes.int64) > 0)
        for kept, moment in pairs:
            with beside(kept):
                gap = kept._running_value() - as_type(moment, kept.dtype)
                step = where_v2(counts, gap * as_type(1 - momentum, kept.dtype), 0)
                writes.append(kept.assign_sub(step))
    update_when_trained(output, writes)


def _moments(x: Tensor, axes: Sequence[int], mask: Any) -> tuple[Tensor, Tensor]:
    if mask is None:
        return nn.moments(x, axes)
    return nn.weighted_moments(x, axes, expand_dims(mask, -1))


class LayerNormalization(_Normalization):
    """Normalises each example along `axis`, which may be a list."""

    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(epsilon, center, scale, **kwargs)
        self.axis = as_axes(axis) or ()

    def build(self, input_shape: Any) -> None:
        self._add_weights([self._size_of(input_shape, axis) for axis in self.axis])

    def call(self, inputs: Tensor) -> Tensor:
        x = self._floats(inputs)
        return nn.layer_normalization(x, self.gamma, self.beta, self.axis, self.epsilon)
