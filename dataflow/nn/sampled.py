"""Losses over very many classes, which score each row against its labels and a shared sample."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.nn.cross_entropy import (
    sigmoid_cross_entropy_with_logits,
    softmax_cross_entropy_with_logits,
)
from dataflow.nn.embeddings import embedding_lookup
from dataflow.ops.arrays import concat
from dataflow.ops.composite import composite
from dataflow.ops.control import stop_gradient
from dataflow.ops.creation import convert_to_tensor, ones_like, zeros_like
from dataflow.ops.indexing.positions import counted
from dataflow.ops.linalg import matmul
from dataflow.ops.math import equal, expm1, log, log1p
from dataflow.ops.precision import as_type, working_type
from dataflow.ops.random import exponential, random_uniform
from dataflow.ops.reductions import reduce_any, reduce_sum
from dataflow.ops.sizes import as_int
from dataflow.ops.sorting import top_k
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.shaping import Identity


class Candidates(NamedTuple):
    """What `log_uniform_candidate_sampler` gives."""

    sampled_candidates: Tensor
    true_expected_count: Tensor
    sampled_expected_count: Tensor


@composite("LogUniformCandidateSampler")
def log_uniform_candidate_sampler(
    true_classes: Any,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    seed: int | None = None,
    name: str | None = None,
) -> Candidates:
    """Draw classes by Zipf's law, and say how often each true and drawn class is expected.

    Class `c` has the chance `log((c + 2) / (c + 1)) / log(range_max + 1)`.
    """
    labels = Identity((None, num_true))(as_type(true_classes, dtypes.int64))
    count, classes = as_int(num_sampled), as_int(range_max)
    if count < 1 or classes < (count if unique else 1):
        raise BadValueError(f"It cannot draw {count} of {classes} classes.")

    def chance(ids: Tensor) -> Tensor:
        return log1p(1 / as_type(ids + 1, dtypes.float32)) / math.log(classes + 1)

    if not unique:
        spread = expm1(random_uniform([count], seed=seed) * math.log(classes + 1))
        drawn = each.minimum(as_type(spread, dtypes.int64), labels._like(classes - 1))
        return Candidates(drawn, chance(labels) * count, chance(drawn) * count)
    # Each class arrives after an exponential time at its own rate, and the first are drawn. Given
    # when the next one arrives, a class's chance of being among them has a closed form.
    times = exponential((classes,), dtypes.float32, seed) / chance(counted(classes))
    earliest, order = top_k(-times, min(count + 1, classes))
    drawn, cutoff = (
        as_type(order[:count], dtypes.int64),
        -earliest[-1] if count < classes else math.inf,
    )
    return Candidates(drawn, *(-expm1(-chance(ids) * cutoff) for ids in (labels, drawn)))


def _scores(
    tables: tuple[Any, Any, str],
    labels: Any,
    inputs: Any,
    candidates: Any,
    remove_accidental_hits: bool,
) -> tuple[Tensor, Tensor]:
    """The distribution wanted over each row's labels and the sample, and the logits of those."""
    weights, biases, strategy = tables
    x, true = convert_to_tensor(inputs), as_type(labels, dtypes.int64)
    sampled = as_type(candidates[0], dtypes.int64)

    def offsets(ids: Tensor, expected: Any) -> Tensor:
        correction = as_type(log(stop_gradient(as_type(expected, working_type(x.dtype)))), x.dtype)
        return embedding_lookup(biases, ids, strategy) - correction

    own = reduce_sum(x[:, None] * embedding_lookup(weights, true, strategy), -1)
    others = matmul(x, embedding_lookup(weights, sampled, strategy), transpose_b=True)
    own, others = own + offsets(true, candidates[1]), others + offsets(sampled, candidates[2])
    if remove_accidental_hits:
        others = select(reduce_any(equal(true[..., None], sampled), 1), x.dtype.min, others)
    share = ones_like(own) / reduce_sum(ones_like(own), 1, keepdims=True)
    return concat([share, zeros_like(others)], 1), concat([own, others], 1)


@composite("nce_loss")
def nce_loss(
    weights: Any,
    biases: Any,
    labels: Any,
    inputs: Any,
    num_sampled: int,
    num_classes: int,
    num_true: int = 1,
    sampled_values: Any = None,
    remove_accidental_hits: bool = False,
    partition_strategy: str = "mod",
    name: str | None = None,
) -> Tensor:
    """Each row's noise-contrastive loss: the logistic loss of its labels against a sample.

    `weights` is [classes, depth], `labels` [batch, num_true] and `inputs` [batch, depth]. Unless
    given, the sample is `log_uniform_candidate_sampler`'s, so number classes by falling frequency.
    """
    candidates = sampled_values or log_uniform_candidate_sampler(
        labels, num_true, num_sampled, True, num_classes
    )
    tables = weights, biases, partition_strategy
    wanted, logits = _scores(tables, labels, inputs, candidates, remove_accidental_hits)
    return reduce_sum(sigmoid_cross_entropy_with_logits(wanted, logits), 1)


@composite("sampled_softmax_loss")
def sampled_softmax_loss(
    weights: Any,
    biases: Any,
    labels: Any,
    inputs: Any,
    num_sampled: int,
    num_classes: int,
    num_true: int = 1,
    sampled_values: Any = None,
    remove_accidental_hits: bool = True,
    partition_strategy: str = "mod",
    name: str | None = None,
    seed: int | None = None,
) -> Tensor:
    """Each row's softmax cross-entropy over its labels and a sample. See `nce_loss`."""
    candidates = sampled_values or log_uniform_candidate_sampler(
        labels, num_true, num_sampled, True, num_classes, seed
    )
    tables = weights, biases, partition_strategy
    wanted, logits = _scores(tables, labels, inputs, candidates, remove_accidental_hits)
    return softmax_cross_entropy_with_logits(wanted, logits)
