"""N-gram counts of integer tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

import dataflow as df
from dataflow.core.tensor import Tensor
from dataflow.onnx.known import unrolled
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import counted, wide
from dataflow.ops.sizes import larger
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.movement import sizes_of


@converts("TfIdfVectorizer")
def count_ngrams(
    x: Tensor,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    rows = wide(x if x._type.rank == 2 else x[None])
    (batch, length), counts = sizes_of(rows), []
    for n, pool in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts)[1:], 1):
        grams, found = pool.reshape(-1, n), df.zeros([batch, len(pool) // n])
        gaps = range(1, 2 if n == 1 else unrolled(max_skip_count) + 2)
        for gap in gaps if min_gram_length <= n <= max_gram_length else ():
            positions = counted(larger(length - (n - 1) * gap, 0))[:, None] + counted(n, 0, gap)
            matches = df.reduce_all(df.equal(Gather(1)(rows, positions)[:, :, None], grams), 3)
            found += df.count_nonzero(matches, 1, dtype=df.float32)
        counts.append(found)
    result = df.concat(counts, 1)
    result = df.minimum(result, 1) if mode == "IDF" else result
    result = result * np.array(weights, np.float32) if weights and mode != "TF" else result
    result = ScatterAdd(1, max(ngram_indexes) + 1)(result, df.constant(ngram_indexes))
    return result if x._type.rank == 2 else result[0]
