"""Layers. The classes follow Keras 3, and functions such as `dense` follow TensorFlow 1."""

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish

if TYPE_CHECKING:
    from dataflow.layers.activations import Activation, LeakyReLU, ReLU, Softmax
    from dataflow.layers.attention import MultiHeadAttention
    from dataflow.layers.base import Layer
    from dataflow.layers.core import (
        Dense,
        Dropout,
        Embedding,
        Flatten,
        Input,
        Lambda,
        Masking,
        Permute,
        RepeatVector,
        Rescaling,
        Reshape,
        TimeDistributed,
    )
    from dataflow.layers.merging import Add, Concatenate, Multiply, add, concatenate, multiply
    from dataflow.layers.normalization import BatchNormalization, LayerNormalization
    from dataflow.layers.recurrent import (
        GRU,
        LSTM,
        RNN,
        Bidirectional,
        GRUCell,
        LSTMCell,
        SimpleRNN,
        SimpleRNNCell,
    )
    from dataflow.layers.scoped import (
        average_pooling1d,
        average_pooling2d,
        batch_normalization,
        conv1d,
        conv2d,
        conv2d_transpose,
        dense,
        dropout,
        flatten,
        max_pooling1d,
        max_pooling2d,
    )
    from dataflow.layers.spatial import (
        AveragePooling1D,
        AveragePooling2D,
        Conv1D,
        Conv2D,
        Conv2DTranspose,
        DepthwiseConv2D,
        GlobalAveragePooling1D,
        GlobalAveragePooling2D,
        GlobalMaxPooling1D,
        GlobalMaxPooling2D,
        MaxPooling1D,
        MaxPooling2D,
        UpSampling2D,
        ZeroPadding2D,
    )
    from dataflow.layers.spatial import AveragePooling1D as AvgPool1D
    from dataflow.layers.spatial import AveragePooling2D as AvgPool2D
    from dataflow.layers.spatial import GlobalAveragePooling1D as GlobalAvgPool1D
    from dataflow.layers.spatial import GlobalAveragePooling2D as GlobalAvgPool2D
    from dataflow.layers.spatial import GlobalMaxPooling1D as GlobalMaxPool1D
    from dataflow.layers.spatial import GlobalMaxPooling2D as GlobalMaxPool2D
    from dataflow.layers.spatial import MaxPooling1D as MaxPool1D
    from dataflow.layers.spatial import MaxPooling2D as MaxPool2D

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "Add",
    "AveragePooling1D",
    "AveragePooling2D",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNormalization",
    "Bidirectional",
    "Concatenate",
    "Conv1D",
    "Conv2D",
    "Conv2DTranspose",
    "Dense",
    "DepthwiseConv2D",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GlobalAveragePooling1D",
    "GlobalAveragePooling2D",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GlobalMaxPooling1D",
    "GlobalMaxPooling2D",
    "Input",
    "LSTMCell",
    "Lambda",
    "Layer",
    "LayerNormalization",
    "LeakyReLU",
    "Masking",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPooling1D",
    "MaxPooling2D",
    "MultiHeadAttention",
    "Multiply",
    "Permute",
    "ReLU",
    "RepeatVector",
    "Rescaling",
    "Reshape",
    "SimpleRNN",
    "SimpleRNNCell",
    "Softmax",
    "TimeDistributed",
    "UpSampling2D",
    "ZeroPadding2D",
    "add",
    "average_pooling1d",
    "average_pooling2d",
    "batch_normalization",
    "concatenate",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "dense",
    "dropout",
    "flatten",
    "max_pooling1d",
    "max_pooling2d",
    "multiply",
]

publish(__name__)
