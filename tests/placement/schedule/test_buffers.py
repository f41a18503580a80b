"""Slots share buffers only where their lives are apart."""

from itertools import combinations

import numpy as np
import pytest

import dataflow as df
from dataflow.core.shapes import TensorType
from placement.fusion.kernel import Kernel
from placement.schedule.buffers import assign_buffers
from placement.schedule.program import Buffer, Launch, Role, Value


def folded(lives, length):
    """`lives` gives each slot's bytes, first step and last step."""
    values = [Value(n, TensorType(df.uint8, (life[0],))) for n, life in enumerate(lives)]
    steps = [
        Launch(
            Kernel((), (), ()),
            tuple(x for x, life in zip(values, lives, strict=True) if life[2] == step),
            tuple(x for x, life in zip(values, lives, strict=True) if life[1] == step),
            (),
        )
        for step in range(length)
    ]
    return assign_buffers([Buffer(Role.TEMPORARY, life[0]) for life in lives], steps, {})


def random_lives(seed, sizes):
    random = np.random.default_rng(seed)
    length = int(random.integers(1, 70))
    spans = np.sort(random.integers(length, size=(40, 2))).tolist()
    return [(int(random.choice(sizes)), *span) for span in spans], length


@pytest.mark.parametrize("seed", range(10))
def test_overlapping_lives_never_share(seed):
    lives, length = random_lives(seed, [4, 16, 64, 100])
    buffers, buffer_of = folded(lives, length)
    assert all(buffers[buffer_of[n]].nbytes >= life[0] for n, life in enumerate(lives))
    for (a, one), (b, other) in combinations(enumerate(lives), 2):
        assert buffer_of[a] != buffer_of[b] or one[2] < other[1] or other[2] < one[1]


@pytest.mark.parametrize("seed", range(10))
def test_equal_slots_need_only_as_many_buffers_as_are_ever_alive(seed):
    lives, length = random_lives(seed, [8])
    alive = max(sum(first <= step <= last for _, first, last in lives) for step in range(length))
    assert len(folded(lives, length)[0]) == alive


def test_small_lasting_values_do_not_take_a_large_passing_one_s_buffer():
    lives = [life for n in range(10) for life in ((400, 2 * n, 2 * n), (100, 2 * n + 1, 20))]
    assert sum(buffer.nbytes for buffer in folded(lives, 21)[0]) == 400 + 9 * 100
