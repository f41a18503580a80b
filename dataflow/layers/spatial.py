"""Convolution and pooling over signals and images.

Channels come last unless `data_format` is "channels_first". `padding` is "valid" or "same". A size
or stride is one number, or one for each spatial axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from dataflow import nn
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.layers.base import Layer, positive
from dataflow.layers.core import Affine
from dataflow.ops.arrays import (
    channels_first,
    channels_last,
    expand_dims,
    pad,
    reshape,
    tile,
)
from dataflow.ops.creation import of_rank
from dataflow.ops.reductions import reduce_max, reduce_mean
from dataflow.primitives.movement import sizes_of

Sizes = int | Sequence[int]


class _Axes:
    """Where a layer's spatial axes and channels are."""

    def __init__(self, layer: Layer, rank: int, data_format: str | None) -> None:
        if data_format not in (None, "channels_last", "channels_first"):
            raise BadValueError(
                f"`data_format` is 'channels_last' or 'channels_first', not {data_format!r}."
            )
        self._name, self.rank = layer.name, rank
        self.channels = 1 if data_format == "channels_first" else -1
        self.spatial = [axis + (2 if self.channels == 1 else 1) for axis in range(rank)]

    def sizes(self, argument: str, value: Any) -> tuple[int, ...]:
        listed = list(value) if isinstance(value, list | tuple) else [value] * self.rank
        if len(listed) != self.rank:
            raise BadValueError(f"`{argument}` takes one number or {self.rank}, not {value!r}.")
        return tuple(positive(argument, size) for size in listed)

    def checked(self, x: Tensor) -> Tensor:
        if x.shape.rank not in (None, self.rank + 2):
            raise BadValueError(
                f"'{self._name}' takes a batch, {self.rank} spatial axes and channels, but its "
                f"input is {x._type}."
            )
        return x

    def channels_last(self, x: Tensor) -> Tensor:
        x = self.checked(x)
        return channels_last(of_rank(x, self.rank + 2)) if self.channels == 1 else x

    def restored(self, x: Tensor) -> Tensor:
        return channels_first(x) if self.channels == 1 else x


def _padding(padding: Any, *more: str) -> str:
    known = ("valid", "same", *more)
    if not isinstance(padding, str) or padding.lower() not in known:
        raise BadValueError(f"`padding` is one of {known}, not {padding!r}.")
    return padding.lower()


class _Sliding(Affine):
    """A kernel that slides along the spatial axes. A subclass says how it mixes the channels."""

    _rank: ClassVar[int] = 2

    def _slide(
        self, kernel_size: Sizes, strides: Sizes, padding: str, data_format: Any, dilation: Sizes
    ) -> None:
        self._axes = axes = _Axes(self, self._rank, data_format)
        self.kernel_size = axes.sizes("kernel_size", kernel_size)
        self.strides = axes.sizes("strides", strides)
        self.dilation_rate = axes.sizes("dilation_rate", dilation)
        self.padding = _padding(padding, *["causal"] * (self._rank == 1))

    def build(self, input_shape: Any) -> None:
        channels = self._size_of(input_shape, self._axes.channels, self._rank + 2)
        self._add_weights([*self.kernel_size, *self._mixing(channels)], [self._outputs(channels)])

    def call(self, inputs: Tensor) -> Tensor:
        x = self._axes.channels_last(self._floats(inputs))
        return self.activation(self._axes.restored(self._biased(self._convolved(x))))

    def _outputs(self, channels: int) -> int:
        raise NotImplementedError

    def _mixing(self, channels: int) -> tuple[int, int]:
        """The kernel's last two sizes."""
        raise NotImplementedError

    def _convolved(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class _Conv(_Sliding):
    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        groups: int = 1,
        *,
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
        self._slide(kernel_size, strides, padding, data_format, dilation_rate)
        self.filters, self.groups = positive("filters", filters), positive("groups", groups)

    def _outputs(self, channels: int) -> int:
        return self.filters

    def _mixing(self, channels: int) -> tuple[int, int]:
        if channels % self.groups or self.filters % self.groups:
            raise BadValueError(
                f"'{self.name}' cannot split {channels} channels and {self.filters} filters into "
                f"{self.groups} groups."
            )
        return channels // self.groups, self.filters

    def _convolved(self, x: Tensor) -> Tensor:
        channels = self.kernel._type.shape[-2] * self.groups
        if sizes_of(x)[-1] != channels and x._type.shape[-1] is not None:
            raise BadValueError(f"'{self.name}' was built for other channels than {x._type} has.")
        if self.padding == "causal":
            x = pad(x, [(0, 0), (self.dilation_rate[0] * (self.kernel_size[0] - 1), 0), (0, 0)])
        padding = "SAME" if self.padding == "same" else "VALID"
        return nn.convolution(x, self.kernel, padding, self.strides, self.dilation_rate)


class Conv1D(_Conv):
    """Convolves [batch, steps, channels] with a [size, channels / groups, filters] kernel.

    With `padding="causal"`, no output depends on a later step.
    """

    _rank = 1


class Conv2D(_Conv):
    """Convolves images with a [height, width, channels / groups, filters] kernel."""


class Conv2DTranspose(_Conv):
    """Spreads each pixel over a window. The kernel is [height, width, filters, channels]."""

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        *,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        **kwargs: Any,
    ) -> None:
        sliding = kernel_size, strides, padding, data_format, dilation_rate
        super().__init__(filters, *sliding, 1, **kwargs)

    def _mixing(self, channels: int) -> tuple[int, int]:
        return self.filters, channels

    def _convolved(self, x: Tensor) -> Tensor:
        batch, *lengths, _ = sizes_of(x)
        sizes = []
        for axis, (length, stride) in enumerate(zip(lengths, self.strides, strict=True)):
            span = self.dilation_rate[axis] * (self.kernel_size[axis] - 1) + 1
            sizes.append(length * stride + (0 if self.padding == "same" else max(span - stride, 0)))
        return nn.conv2d_transpose(
            x,
            self.kernel,
            [batch, *sizes, self.filters],
            self.strides,
            self.padding.upper(),
            dilations=self.dilation_rate,
        )


class DepthwiseConv2D(_Sliding):
    """Convolves each channel alone. The kernel is [height, width, channels, depth_multiplier]."""

    def __init__(
        self,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        depth_multiplier: int = 1,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        activation: Any = None,
        use_bias: bool = True,
        depthwise_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        depthwise_regularizer: Any = None,
        bias_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        pairs = (depthwise_initializer, bias_initializer), (depthwise_regularizer, bias_regularizer)
        super().__init__(activation, use_bias, *pairs, **kwargs)
        self._slide(kernel_size, strides, padding, data_format, dilation_rate)
        self.depth_multiplier = positive("depth_multiplier", depth_multiplier)

    def _outputs(self, channels: int) -> int:
        return channels * self.depth_multiplier

    def _mixing(self, channels: int) -> tuple[int, int]:
        return channels, self.depth_multiplier

    def _convolved(self, x: Tensor) -> Tensor:
        padding = self.padding.upper()
        return nn.depthwise_conv2d(x, self.kernel, self.strides, padding, self.dilation_rate)


class _Pooling(Layer):
    _casts = False
    _rank: ClassVar[int]
    _kind: ClassVar[str]

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: str = "valid",
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._axes = _Axes(self, self._rank, data_format)
        self.pool_size = self._axes.sizes("pool_size", pool_size)
        self.strides = self._axes.sizes("strides", pool_size if strides is None else strides)
        self.padding = _padding(padding)

    def call(self, inputs: Tensor) -> Tensor:
        x, padding = self._axes.channels_last(inputs), self.padding.upper()
        pooled = nn.pool(x, self.pool_size, self._kind, padding, strides=self.strides)
        return self._axes.restored(pooled)


class MaxPooling1D(_Pooling):
    """The maximum of each window of steps. `strides` is `pool_size` unless given."""

    _rank, _kind = 1, "MAX"


class MaxPooling2D(_Pooling):
    """The maximum of each window of pixels. `strides` is `pool_size` unless given."""

    _rank, _kind = 2, "MAX"


class AveragePooling1D(_Pooling):
    """The mean of each window of steps, not counting padding."""

    _rank, _kind = 1, "AVG"


class AveragePooling2D(_Pooling):
    """The mean of each window of pixels, not counting padding."""

    _rank, _kind = 2, "AVG"


class _GlobalPooling(Layer):
    _casts = False
    _rank: ClassVar[int]
    _averages: ClassVar[bool]

    def __init__(
        self, data_format: str | None = None, keepdims: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._axes, self.keepdims = _Axes(self, self._rank, data_format), keepdims

    def call(self, inputs: Tensor) -> Tensor:
        reduce = reduce_mean if self._averages else reduce_max
        return reduce(self._axes.checked(inputs), self._axes.spatial, self.keepdims)


class GlobalMaxPooling1D(_GlobalPooling):
    """Each channel's maximum over the steps."""

    _rank, _averages = 1, False


class GlobalMaxPooling2D(_GlobalPooling):
    """Each channel's maximum over the image."""

    _rank, _averages = 2, False


class GlobalAveragePooling1D(_GlobalPooling):
    """Each channel's mean over the steps that are not masked, or zero if there are none."""

    _rank, _averages = 1, True

    def call(self, inputs: Tensor, mask: Any = None) -> Tensor:
        if mask is None:
            return super().call(inputs)
        weights = expand_dims(mask, self._axes.channels)
        x, axes = self._axes.checked(inputs), self._axes.spatial
        return nn.weighted_moments(x, axes, weights, keep_dims=self.keepdims)[0]


class GlobalAveragePooling2D(_GlobalPooling):
    """Each channel's mean over the image."""

    _rank, _averages = 2, True


class UpSampling2D(Layer):
    """Repeats each pixel `size` times in each direction."""

    _casts = False

    def __init__(self, size: Sizes = 2, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._axes = _Axes(self, 2, data_format)
        self.size = self._axes.sizes("size", size)

    def call(self, inputs: Tensor) -> Tensor:
        x, (down, across) = self._axes.channels_last(inputs), self.size
        batch, height, width, channels = sizes_of(x)
        repeated = tile(x[:, :, None, :, None], [1, 1, down, 1, across, 1])
        sizes = [batch, height * down, width * across, channels]
        return self._axes.restored(reshape(repeated, sizes))


class ZeroPadding2D(Layer):
    """Puts zeros around images. `padding` is one amount, or for each axis one or a pair."""

    _casts = False

    def __init__(self, padding: Any = 1, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._axes = _Axes(self, 2, data_format)
        self.padding = tuple(map(_pair, _pair(padding)))

    def call(self, inputs: Tensor) -> Tensor:
        x = self._axes.channels_last(inputs)
        return self._axes.restored(pad(x, [(0, 0), *self.padding, (0, 0)]))


def _pair(padding: Any) -> tuple[Any, ...]:
    pair = tuple(padding) if isinstance(padding, list | tuple) else (padding, padding)
    if len(pair) != 2:
        raise BadValueError(f"`padding` holds single amounts or pairs, not {padding!r}.")
    return pair
