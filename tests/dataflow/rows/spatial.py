"""Convolution and pooling."""

from tests.dataflow.rows.row import Input, named, real

ROWS = [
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
