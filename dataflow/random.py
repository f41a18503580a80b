"""Random numbers."""

from dataflow.api.namespaces import publish
from dataflow.nn.sampled import log_uniform_candidate_sampler
from dataflow.ops.random import categorical, multinomial, set_random_seed, truncated_normal
from dataflow.ops.random import random_normal as normal
from dataflow.ops.random import random_shuffle as shuffle
from dataflow.ops.random import random_uniform as uniform

__all__ = [
    "categorical",
    "log_uniform_candidate_sampler",
    "multinomial",
    "normal",
    "set_random_seed",
    "shuffle",
    "truncated_normal",
    "uniform",
]

publish(__name__)
