"""A function's random numbers are fresh for each element, wherever they come from."""

import os
import random
import secrets
import sys
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

import dataflow as df

Dataset = df.data.Dataset
GENERATOR = np.random.default_rng(0)
HOLDER = SimpleNamespace(steps=[SimpleNamespace(rng=np.random.RandomState(0))])
SOURCES = {
    "numpy": lambda: np.random.random(),
    "generator": lambda: GENERATOR.random(),
    "method": GENERATOR.random,
    "partial": partial(GENERATOR.uniform, 0, 1),
    "attribute": lambda: HOLDER.steps[0].rng.rand(),
    "new generator": lambda: np.random.default_rng().random(),
    "python": lambda: random.random(),
    "instance": lambda own=random.Random(0): own.uniform(0, 1),  # noqa: B008
    "secrets": lambda: secrets.randbelow(1 << 24) / (1 << 24),
    "system": lambda: int.from_bytes(os.urandom(3)) / (1 << 24),
}


def zeros(rows):
    return Dataset.from_tensor_slices(np.zeros(rows, np.float32))


@pytest.mark.parametrize("source", SOURCES)
def test_noise_is_fresh_and_keeps_the_type(source):
    noisy = zeros(20).map(lambda x: x + SOURCES[source]())
    assert noisy.element_spec == df.TensorSpec([], df.float32)
    assert len({*noisy, *noisy}) > 35


@pytest.mark.parametrize("source", SOURCES)
def test_a_rare_branch_is_taken(source):
    draw = SOURCES[source]
    assert 0 < sum(zeros(500).map(lambda x: x + 1 if draw() < 0.06 else x)) < 100


def test_pytorch_s_generators_count_too():
    import torch

    own = torch.Generator().manual_seed(0)
    for draw in lambda: torch.rand(()), lambda: torch.rand((), generator=own):
        assert 0 < sum(zeros(500).map(lambda x, draw=draw: x + float(draw() < 0.06))) < 100


def test_a_source_of_the_user_s_own_making():
    numbers = count()
    assert len(set(zeros(20).map(lambda x: x + next(numbers) * 7919 % 101))) == 20


def test_df_ops_and_other_randomness_mix():
    pairs = zeros(20).map(lambda x: (df.exp(x) + np.random.random(), df.random_uniform([])), 2)
    ((ours, theirs),) = pairs.batch(20)
    assert len(set(ours)) > 17 < len(set(theirs))
    assert ((ours >= 1) & (ours <= 2)).all()


def test_sizes_and_other_steps_may_be_random():
    rng = np.random.default_rng(0)
    rows = Dataset.from_tensors(np.arange(9)).repeat(30).map(lambda x: x[: rng.integers(1, 9)])
    assert rows.element_spec.shape.as_list() == [None]
    assert len({len(row) for row in rows}) > 3
    assert 20 < len(list(zeros(100).filter(lambda _: rng.random() < 0.5))) < 80
    assert len(set(zeros(20).flat_map(lambda x: Dataset.from_tensors(x + rng.random())))) == 20


def test_a_function_without_it_is_traced_with_the_values_of_that_time():
    dataset, offset, before = zeros(2), df.constant(100.0), sys.getprofile()
    for step in 1, 10:
        dataset = dataset.map(lambda x: x + step)  # noqa: B023
    assert list(dataset.map(lambda x: x + offset)) == [111, 111]
    assert sys.getprofile() is before
    with pytest.raises(df.errors.UnimplementedError, match="made outside"):
        dataset.map(lambda x: x + offset * np.random.random())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: df.image.random_flip_left_right(x + df.random_normal([2, 2, 1])),
        lambda x: Dataset.from_tensor_slices(x).map(df.square).shuffle(2),
    ],
)
def test_the_graph_s_own_randomness_needs_no_call_for_each_element(function):
    calls, images = [], Dataset.from_tensor_slices(np.zeros((5, 2, 2, 1), np.float32))
    step = images.flat_map if isinstance(function(df.zeros([2, 2, 1])), Dataset) else images.map
    dataset = step(lambda x: calls.append(x) or function(x))
    calls.clear()
    assert list(dataset) and not calls
