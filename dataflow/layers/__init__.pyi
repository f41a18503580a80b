from .activations import (
    Activation as Activation,
    LeakyReLU as LeakyReLU,
    ReLU as ReLU,
    Softmax as Softmax,
)
from .aliases import (
    AvgPool1D as AvgPool1D,
    AvgPool2D as AvgPool2D,
    GlobalAvgPool1D as GlobalAvgPool1D,
    GlobalAvgPool2D as GlobalAvgPool2D,
    GlobalMaxPool1D as GlobalMaxPool1D,
    GlobalMaxPool2D as GlobalMaxPool2D,
    MaxPool1D as MaxPool1D,
    MaxPool2D as MaxPool2D,
)
from .attention import MultiHeadAttention as MultiHeadAttention
from .base import Layer as Layer
from .core import (
    Dense as Dense,
    Dropout as Dropout,
    Embedding as Embedding,
    Flatten as Flatten,
    Input as Input,
    Lambda as Lambda,
    Masking as Masking,
    Permute as Permute,
    RepeatVector as RepeatVector,
    Rescaling as Rescaling,
    Reshape as Reshape,
    TimeDistributed as TimeDistributed,
)
from .merging import (
    Add as Add,
    Concatenate as Concatenate,
    Multiply as Multiply,
    add as add,
    concatenate as concatenate,
    multiply as multiply,
)
from .normalization import (
    BatchNormalization as BatchNormalization,
    LayerNormalization as LayerNormalization,
)
from .recurrent import (
    GRU as GRU,
    LSTM as LSTM,
    RNN as RNN,
    Bidirectional as Bidirectional,
    GRUCell as GRUCell,
    LSTMCell as LSTMCell,
    SimpleRNN as SimpleRNN,
    SimpleRNNCell as SimpleRNNCell,
)
from .scoped import (
    average_pooling1d as average_pooling1d,
    average_pooling2d as average_pooling2d,
    batch_normalization as batch_normalization,
    conv1d as conv1d,
    conv2d as conv2d,
    conv2d_transpose as conv2d_transpose,
    dense as dense,
    dropout as dropout,
    flatten as flatten,
    max_pooling1d as max_pooling1d,
    max_pooling2d as max_pooling2d,
)
from .spatial import (
    AveragePooling1D as AveragePooling1D,
    AveragePooling2D as AveragePooling2D,
    Conv1D as Conv1D,
    Conv2D as Conv2D,
    Conv2DTranspose as Conv2DTranspose,
    DepthwiseConv2D as DepthwiseConv2D,
    GlobalAveragePooling1D as GlobalAveragePooling1D,
    GlobalAveragePooling2D as GlobalAveragePooling2D,
    GlobalMaxPooling1D as GlobalMaxPooling1D,
    GlobalMaxPooling2D as GlobalMaxPooling2D,
    MaxPooling1D as MaxPooling1D,
    MaxPooling2D as MaxPooling2D,
    UpSampling2D as UpSampling2D,
    ZeroPadding2D as ZeroPadding2D,
)
