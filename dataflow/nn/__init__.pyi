from . import rnn_cell as rnn_cell
from .activations import (
    bias_add as bias_add,
    crelu as crelu,
    elu as elu,
    gelu as gelu,
    l2_loss as l2_loss,
    leaky_relu as leaky_relu,
    log_softmax as log_softmax,
    relu as relu,
    relu6 as relu6,
    selu as selu,
    softmax as softmax,
    softplus as softplus,
    softsign as softsign,
    swish as swish,
    xw_plus_b as xw_plus_b,
)
from .aliases import (
    depth_to_space as depth_to_space,
    in_top_k as in_top_k,
    l2_normalize as l2_normalize,
    lrn as lrn,
    sigmoid as sigmoid,
    silu as silu,
    space_to_depth as space_to_depth,
    tanh as tanh,
    top_k as top_k,
    zero_fraction as zero_fraction,
)
from .attention import dot_product_attention as dot_product_attention
from .convolutions import (
    atrous_conv2d as atrous_conv2d,
    atrous_conv2d_transpose as atrous_conv2d_transpose,
    conv1d as conv1d,
    conv1d_transpose as conv1d_transpose,
    conv2d as conv2d,
    conv2d_transpose as conv2d_transpose,
    conv3d as conv3d,
    conv3d_transpose as conv3d_transpose,
    convolution as convolution,
    depthwise_conv2d as depthwise_conv2d,
    separable_conv2d as separable_conv2d,
)
from .cross_entropy import (
    sigmoid_cross_entropy_with_logits as sigmoid_cross_entropy_with_logits,
    softmax_cross_entropy_with_logits as softmax_cross_entropy_with_logits,
    softmax_cross_entropy_with_logits_v2 as softmax_cross_entropy_with_logits_v2,
    sparse_softmax_cross_entropy_with_logits as sparse_softmax_cross_entropy_with_logits,
    weighted_cross_entropy_with_logits as weighted_cross_entropy_with_logits,
)
from .embeddings import embedding_lookup as embedding_lookup
from .normalization import (
    batch_normalization as batch_normalization,
    fused_batch_norm as fused_batch_norm,
    layer_normalization as layer_normalization,
    local_response_normalization as local_response_normalization,
    moments as moments,
    rms_normalization as rms_normalization,
    weighted_moments as weighted_moments,
)
from .pooling import (
    avg_pool as avg_pool,
    avg_pool1d as avg_pool1d,
    avg_pool2d as avg_pool2d,
    avg_pool3d as avg_pool3d,
    max_pool as max_pool,
    max_pool1d as max_pool1d,
    max_pool2d as max_pool2d,
    max_pool3d as max_pool3d,
    pool as pool,
)
from .regularization import dropout as dropout
from .rnn import (
    bidirectional_dynamic_rnn as bidirectional_dynamic_rnn,
    dynamic_rnn as dynamic_rnn,
    static_rnn as static_rnn,
)
from .sampled import (
    log_uniform_candidate_sampler as log_uniform_candidate_sampler,
    nce_loss as nce_loss,
    sampled_softmax_loss as sampled_softmax_loss,
)
