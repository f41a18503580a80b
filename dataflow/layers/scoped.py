"""TensorFlow 1's functional layers. Their weights come from `get_variable`, so `reuse` shares them.

Each takes the arguments of the class of the same name, after its inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow.core.module import snake_case
from dataflow.core.scopes import variable_scope
from dataflow.core.tensor import Tensor
from dataflow.layers import core, normalization, spatial
from dataflow.layers.base import Layer
from dataflow.ops.creation import convert_to_tensor


def share_weights(layer: Layer, scope: Any, default_name: str, reuse: Any) -> None:
    """Make a layer find its weights by name, in a scope under the current one."""
    given = default_name if scope is None and reuse else scope
    with variable_scope(given, default_name, reuse=reuse, auxiliary_name_scope=False) as found:
        layer._layer_state.scope, layer._name = found, found.name.rpartition("/")[2]


def _apply(kind: Callable[..., Layer], inputs: Any, name: Any, reuse: Any, **settings: Any) -> Any:
    x, training = convert_to_tensor(inputs), settings.pop("training", False)
    default_name = snake_case(kind.__name__)
    with x.graph.as_default():
        layer = kind(name=default_name, dtype=x.dtype if x.dtype.is_floating else None, **settings)
        share_weights(layer, name, default_name, reuse)
        return layer(x, training=training)


def dense(
    inputs: Any,
    units: int,
    activation: Any = None,
    use_bias: bool = True,
    kernel_initializer: Any = None,
    bias_initializer: Any = "zeros",
    *,
    name: str | None = None,
    reuse: Any = None,
    **kwargs: Any,
) -> Tensor:
    """Apply a `Dense`. The kernel's initialiser is the variable scope's unless given."""
    kwargs |= {"kernel_initializer": kernel_initializer, "bias_initializer": bias_initializer}
    kwargs |= {"units": units, "activation": activation, "use_bias": use_bias}
    return _apply(core.Dense, inputs, name, reuse, **kwargs)


def _convolution(kind: type[Layer]) -> Callable[..., Tensor]:
    def apply(
        inputs: Any,
        filters: int,
        kernel_size: Any,
        strides: Any = 1,
        padding: str = "valid",
        data_format: str = "channels_last",
        *,
        kernel_initializer: Any = None,
        name: str | None = None,
        reuse: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        kwargs |= {"filters": filters, "kernel_size": kernel_size, "strides": strides}
        kwargs |= {"padding": padding, "data_format": data_format}
        return _apply(kind, inputs, name, reuse, kernel_initializer=kernel_initializer, **kwargs)

    return _named(apply, kind)


def _pooling(kind: type[spatial._Pooling]) -> Callable[..., Tensor]:
    def apply(
        inputs: Any,
        pool_size: Any,
        strides: Any,
        padding: str = "valid",
        data_format: str = "channels_last",
        name: str | None = None,
    ) -> Tensor:
        layer = kind(pool_size, strides, padding, data_format, name=name or apply.__name__)
        return layer(convert_to_tensor(inputs))

    return _named(apply, kind)


def _named(function: Any, kind: type[Layer]) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = snake_case(kind.__name__)
    function.__doc__ = f"Apply a `{kind.__name__}`."
    return function


conv1d, conv2d = _convolution(spatial.Conv1D), _convolution(spatial.Conv2D)
conv2d_transpose = _convolution(spatial.Conv2DTranspose)
max_pooling1d, max_pooling2d = _pooling(spatial.MaxPooling1D), _pooling(spatial.MaxPooling2D)
average_pooling1d = _pooling(spatial.AveragePooling1D)
average_pooling2d = _pooling(spatial.AveragePooling2D)


def flatten(inputs: Any, name: str | None = None) -> Tensor:
    """Make each row a vector."""
    return core.Flatten(name=name or "flatten")(convert_to_tensor(inputs))


def dropout(
    inputs: Any,
    rate: Any = 0.5,
    noise_shape: Any = None,
    seed: int | None = None,
    training: Any = False,
    name: str | None = None,
) -> Tensor:
    """Apply a `Dropout`."""
    layer = core.Dropout(rate, noise_shape, seed, name=name or "dropout")
    return layer(convert_to_tensor(inputs), training=training)


def batch_normalization(
    inputs: Any,
    axis: int = -1,
    momentum: Any = 0.99,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    *,
    training: Any = False,
    name: str | None = None,
    reuse: Any = None,
    fused: bool | None = None,
    **kwargs: Any,
) -> Tensor:
    """Apply a `BatchNormalization`. Depending on `UPDATE_OPS` is allowed, never needed."""
    kwargs |= {"axis": axis, "momentum": momentum, "epsilon": epsilon}
    kwargs |= {"center": center, "scale": scale, "training": training}
    return _apply(normalization.BatchNormalization, inputs, name, reuse, **kwargs)
