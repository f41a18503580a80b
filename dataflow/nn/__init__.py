"""Neural-network ops."""

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish

if TYPE_CHECKING:
    from dataflow.linalg.norms import l2_normalize
    from dataflow.nn import rnn_cell
    from dataflow.nn.activations import (
        bias_add,
        crelu,
        elu,
        gelu,
        l2_loss,
        leaky_relu,
        log_softmax,
        relu,
        relu6,
        selu,
        softmax,
        softplus,
        softsign,
        swish,
        xw_plus_b,
    )
    from dataflow.nn.activations import swish as silu
    from dataflow.nn.attention import dot_product_attention
    from dataflow.nn.convolutions import (
        atrous_conv2d,
        atrous_conv2d_transpose,
        conv1d,
        conv1d_transpose,
        conv2d,
        conv2d_transpose,
        conv3d,
        conv3d_transpose,
        convolution,
        depthwise_conv2d,
        separable_conv2d,
    )
    from dataflow.nn.cross_entropy import (
        sigmoid_cross_entropy_with_logits,
        softmax_cross_entropy_with_logits,
        softmax_cross_entropy_with_logits_v2,
        sparse_softmax_cross_entropy_with_logits,
        weighted_cross_entropy_with_logits,
    )
    from dataflow.nn.embeddings import embedding_lookup
    from dataflow.nn.normalization import (
        batch_normalization,
        fused_batch_norm,
        layer_normalization,
        local_response_normalization,
        moments,
        rms_normalization,
        weighted_moments,
    )
    from dataflow.nn.normalization import local_response_normalization as lrn
    from dataflow.nn.pooling import (
        avg_pool,
        avg_pool1d,
        avg_pool2d,
        avg_pool3d,
        max_pool,
        max_pool1d,
        max_pool2d,
        max_pool3d,
        pool,
    )
    from dataflow.nn.regularization import dropout
    from dataflow.nn.rnn import bidirectional_dynamic_rnn, dynamic_rnn, static_rnn
    from dataflow.nn.sampled import log_uniform_candidate_sampler, nce_loss, sampled_softmax_loss
    from dataflow.ops.indexing.splitting import depth_to_space, space_to_depth
    from dataflow.ops.math import sigmoid, tanh
    from dataflow.ops.reductions import zero_fraction
    from dataflow.ops.sorting import in_top_k, top_k

__all__ = [
    "atrous_conv2d",
    "atrous_conv2d_transpose",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_normalization",
    "bias_add",
    "bidirectional_dynamic_rnn",
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "convolution",
    "crelu",
    "depth_to_space",
    "depthwise_conv2d",
    "dot_product_attention",
    "dropout",
    "dynamic_rnn",
    "elu",
    "embedding_lookup",
    "fused_batch_norm",
    "gelu",
    "in_top_k",
    "l2_loss",
    "l2_normalize",
    "layer_normalization",
    "leaky_relu",
    "local_response_normalization",
    "log_softmax",
    "log_uniform_candidate_sampler",
    "lrn",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "moments",
    "nce_loss",
    "pool",
    "relu",
    "relu6",
    "rms_normalization",
    "rnn_cell",
    "sampled_softmax_loss",
    "selu",
    "separable_conv2d",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "silu",
    "softmax",
    "softmax_cross_entropy_with_logits",
    "softmax_cross_entropy_with_logits_v2",
    "softplus",
    "softsign",
    "space_to_depth",
    "sparse_softmax_cross_entropy_with_logits",
    "static_rnn",
    "swish",
    "tanh",
    "top_k",
    "weighted_cross_entropy_with_logits",
    "weighted_moments",
    "xw_plus_b",
    "zero_fraction",
]

publish(__name__)
