"""The counts of a GPU's step, on a model that is quick to plan."""

import dataflow as df
from benchmarks.gpu_compile import models, steps
from placement.pipeline import Options


def embedding(feeds):
    words = models._fed(feeds, "int64", 4, 8)
    table = models._weights(16, 8)
    hidden = df.gather(table, words) + df.gather(table, 15 - words)
    return models._loss(feeds, df.layers.Dense(16)(hidden))


def test_the_host_waits_before_the_commit_and_at_the_end_and_for_no_check(monkeypatch):
    monkeypatch.setitem(models.MODELS, "embedding", embedding)
    enqueues, waits = steps._second_step(steps._scheduled("embedding", 1, Options()))
    assert waits == 2 and 5 < enqueues < 30
