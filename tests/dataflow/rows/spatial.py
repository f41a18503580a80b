"""Convolution and pooling."""

import numpy as np

from tests.dataflow.rows.row import Input, fixed, named, real, row

IMAGES = real(3, 5, 6, 2)
SIGNALS = real(3, 7, 2)
VOLUMES = real(3, 4, 3, 4, 2)


def channels_first(m, x, w):
    """TensorFlow's CPU kernels take only NHWC, so there the operands are transposed instead."""
    padding = [[2, 0], [0, 1]]
    if m.__name__ == "dataflow":
        return m.nn.conv2d(x, w, [1, 1, 1, 2], [[0, 0], [0, 0], *padding], data_format="NCHW")
    y = m.nn.conv2d(m.transpose(x, [0, 2, 3, 1]), w, [1, 2], [[0, 0], *padding, [0, 0]])
    return m.transpose(y, [0, 3, 1, 2])


ROWS = [
    row("conv2d with the channels first", channels_first, real(3, 2, 4, 3), real(2, 2, 2, 3)),
    named("nn.conv1d", SIGNALS, real(3, 2, 4), stride=2, padding="SAME"),
    named(
        "nn.conv3d", VOLUMES, fixed(real(3, 2, 2, 2, 3)), strides=[1, 2, 1, 2, 1], padding="SAME"
    ),
    named(
        "nn.convolution dilated", IMAGES, real(2, 3, 2, 1), padding="VALID", dilation_rate=[3, 1]
    ),
    named("nn.atrous_conv2d", IMAGES, fixed(real(2, 3, 2, 3)), rate=2, padding="SAME"),
    named("nn.depthwise_conv2d", IMAGES, real(3, 2, 2, 3), strides=[1, 2, 2, 1], padding="SAME"),
    named(
        "nn.separable_conv2d",
        IMAGES,
        real(2, 2, 2, 2),
        real(1, 1, 4, 3),
        strides=[1, 1, 1, 1],
        padding="VALID",
        rate=[2, 2],
    ),
    row(
        "conv2d_transpose",
        lambda m, x, w: m.nn.conv2d_transpose(x, w, [m.shape(x)[0], 5, 6, 3], 2),
        real(3, 3, 3, 2),
        real(3, 2, 3, 2),
    ),
    named(
        "nn.conv1d_transpose",
        SIGNALS,
        real(3, 4, 2),
        output_shape=[3, 16, 4],
        strides=2,
        padding="VALID",
    ),
    row(
        "conv3d_transpose",
        lambda m, x, w: m.nn.conv3d_transpose(x, w, [3, 7, 3, 4, 1], [1, 2, 1, 1, 1]),
        VOLUMES,
        fixed(real(3, 2, 1, 1, 2)),
    ),
    named(
        "nn.atrous_conv2d_transpose",
        IMAGES,
        real(2, 2, 1, 2),
        output_shape=[3, 7, 8, 1],
        rate=2,
        padding="VALID",
    ),
    row(
        "pooling of signals",
        lambda m, x: [op(x, 3, 2, "SAME") for op in (m.nn.max_pool1d, m.nn.avg_pool1d)],
        SIGNALS,
    ),
    row(
        "pooling of images",
        lambda m, x: [op(x, 2, 3, "SAME") for op in (m.nn.max_pool2d, m.nn.avg_pool2d)],
        IMAGES,
    ),
    row(
        "pooling of volumes",
        lambda m, x: [op(x, 3, [2, 1, 2], "SAME") for op in (m.nn.max_pool3d, m.nn.avg_pool3d)],
        VOLUMES,
    ),
    named(
        "nn.pool dilated",
        IMAGES,
        window_shape=[2, 2],
        pooling_type="MAX",
        padding="VALID",
        dilation_rate=[2, 3],
    ),
    named(
        "nn.max_pool ties",
        Input((3, 4, 4, 2), then=np.round),
        ksize=2,
        strides=2,
        padding="VALID",
        orders=1,
    ),
    named("nn.conv2d", real(3, 5, 4, 2), real(3, 3, 2, 3), strides=1, padding="SAME"),
    named(
        "nn.conv2d strided",
        real(3, 6, 7, 1),
        real(3, 2, 1, 2),
        strides=[1, 2, 3, 1],
        padding="SAME",
    ),
    named("nn.max_pool", real(3, 5, 4, 3), ksize=2, strides=2, padding="VALID"),
    named(
        "nn.max_pool overlapping",
        Input((3, 5, 4, 2), -3, -1),
        ksize=[1, 3, 2, 1],
        strides=[1, 2, 1, 1],
        padding="SAME",
    ),
    named("nn.avg_pool", real(3, 5, 4, 2), ksize=3, strides=2, padding="SAME"),
    named("nn.avg_pool valid", real(3, 4, 3, 2), ksize=2, strides=1, padding="VALID"),
]
