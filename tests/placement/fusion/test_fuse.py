import numpy as np
import pytest

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange, Read, Write
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import WHOLE, Concat, Reshape, Slice, Transpose
from dataflow.primitives.pooling import Pool, PoolWinner, Unpool
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.sources import Iota
from dataflow.primitives.window import Window
from tests.workers.codegen.graphs import Builder, check_fused, random_graph
from workers.backends.numpy import NumpyBackend


@pytest.fixture
def add():
    return Builder()


def kinds(add):
    return [
        " ".join(node.primitive.kind for node in group.nodes if node.primitive.kind != "constant")
        for group in add.groups()
    ]


def variable(add, name, *shape):
    return add(Read(name, TensorType(dtypes.float32, shape)))


def test_views_and_producers_and_epilogue_join_a_reduction(add):
    turned = add(Transpose((1, 0)), add(Reshape((4, 6)), add.ones(24)))
    total = add(Reduce(each.add, (1,)), add(each.exp, add(Slice(((1, None, 2), WHOLE)), turned)))
    add.fetch(add(each.multiply, total, add.scalar(0.25)))
    assert kinds(add) == ["reshape transpose slice exp reduce_add multiply"]
    assert not add.groups()[0].overwritable


def test_a_layer_is_one_kernel_that_stores_what_others_read(add):
    product = add(MatMul(), add(each.exp, add.ones(4, 6)), add.ones(6, 5))
    biased = add(each.add, product, add.ones(5))
    active = add(each.relu, biased)
    add.fetch(biased, active)
    assert kinds(add) == ["exp", "matmul add relu"]
    assert add.groups()[1].outputs == (biased, active)


def test_an_adam_update_with_its_replicas_sum_is_one_kernel_in_place(add):
    gradients = []
    for add.device in (2, 1, 0):
        gradients.append(add(MatMul(), add.ones(8, 3), add.ones(3, 8)))
    m, v, w = (variable(add, name, 8, 8) for name in "mvw")
    g = add(each.add, add(each.add, *gradients[:2]), gradients[2])
    mean = add(each.add, m, add(each.multiply, add(each.subtract, g, m), add.scalar(0.1)))
    square = add(each.add, v, add(each.subtract, add(each.multiply, g, g), v))
    rate = add(each.sqrt, add(each.power, add.scalar(0.9), add.ones()))
    move = add(each.divide, add(each.multiply, rate, mean), add(each.sqrt, square))
    moved = add(each.subtract, w, move)
    for name, value in zip("mvw", (mean, square, moved), strict=True):
        add(Write(name), value)
    assert kinds(add)[:-1] == ["matmul"] * 3 + ["power sqrt"]
    update = add.groups()[-1]
    assert update.outputs == (mean, square, moved)
    assert update.overwritable == {m, v, w, *gradients}


def test_an_update_is_kept_apart_from_what_the_run_fetches(add):
    w = variable(add, "w", 8)
    g = add(each.exp, add.ones(8))
    add(Write("w"), add(each.subtract, w, g))
    add.fetch(g)
    assert kinds(add) == ["exp", "subtract"]


def test_an_input_read_at_another_position_is_not_overwritable(add):
    x, y, z = add.ones(4, 4), add.ones(4, 4), add.ones(4)
    add.fetch(add(each.add, add(each.add, x, add(Transpose((1, 0)), x)), add(each.add, y, z)))
    assert [group.overwritable for group in add.groups()] == [{y}]


def test_expensive_work_is_done_once(add):
    key = add.feed(np.array(7))
    bits = add(each.Philox(), add(Iota(dtypes.int64, (4, 4), (4, 1))), key, key)
    mask = add(each.Cast(dtypes.float32), bits)
    forward = add(MatMul(), add(each.multiply, mask, add.ones(4, 4)), add.ones(4, 4))
    add.fetch(add(each.multiply, forward, mask), add(each.add, add(each.exp, add.ones(4)), forward))
    assert " ".join(kinds(add)).count("philox") == 1
    assert "exp" in kinds(add)


def test_a_pool_joins_its_winners_and_an_unpool_the_gradient_of_relu(add):
    geometry, images = (Window((2, 2)), (2, 2)), add.ones(2, 4, 4, 3)
    pooled = add(Pool(*geometry, each.maximum), images)
    product = add(MatMul(), add(Reshape((2, 12)), pooled), add.ones(12, 12))
    winners = add(PoolWinner(*geometry), images)
    spread = add(Unpool(*geometry, (4, 4)), add(Reshape((2, 2, 2, 3)), product), winners)
    add.fetch(add(each.Select(), add(each.less, add.scalar(0), images), spread, add.scalar(0)))
    assert kinds(add) == ["pool poolwinner", "reshape matmul", "reshape unpool less select"]


def test_a_value_that_leaves_and_returns_makes_no_cycle(add):
    first = add(each.exp, add.ones(4))
    add.device = 1
    away = add(each.negative, first)
    add.device = 0
    add.fetch(add(each.add, first, away))
    assert kinds(add) == ["exp", "negative", "add"]


def test_a_product_does_not_wait_for_another_device(add):
    add.device = 1
    theirs = add(MatMul(), add.ones(4, 4), add.ones(4, 4))
    add.device = 0
    add.fetch(add(each.add, add(MatMul(), add.ones(4, 4), add.ones(4, 4)), theirs))
    assert kinds(add) == ["matmul", "matmul", "add"]


def test_what_the_host_checks_is_stored(add):
    labels = add(each.negative, add.feed(np.arange(4)))
    add(CheckRange("Label", 3), labels)
    add.fetch(add(each.absolute, labels))
    assert labels in add.groups()[0].outputs


@pytest.mark.parametrize("link", ["add", "reshape", "halves"])
def test_a_long_chain_makes_bounded_kernels(add, link):
    x, length = add.ones(4), 100_000 if link == "add" else 2000
    one = add.scalar(1)
    for _ in range(length):
        if link == "add":
            x = add(each.add, x, one)
        elif link == "reshape":
            x = add(Reshape((4,) if x.type.rank == 2 else (2, 2)), x)
        else:  # Each link doubles the positions at which the first value is wanted.
            x = add(Concat(0), add(Slice(((2, 4, 1),)), x), add(Slice(((0, 2, 1),)), x))
    add.fetch(add(each.negative, x))
    groups = add.groups()
    assert max(len(group.inputs + group.nodes) for group in groups) <= 100
    assert len(groups) <= length / (40 if link == "add" else 2)


def test_fusion_can_be_switched_off(add, monkeypatch):
    add.fetch(add(each.exp, add(Reshape((2, 2)), add(each.add, add.ones(4), add.scalar(1)))))
    assert kinds(add) == ["add reshape exp"]
    monkeypatch.setenv("DATAFLOW_DISABLE", "fusion")
    assert kinds(add) == ["add", "exp"]


@pytest.mark.parametrize("devices", [1, 3])
def test_random_graphs_keep_their_values_in_the_order_given(devices):
    check_fused(NumpyBackend(), [random_graph(seed, 40, devices) for seed in range(150)])


def chain(add, functions, size):
    value = add.ones(size)
    for function in functions:
        value = add(function, value)
    add.fetch(value)


def test_only_a_long_irregular_chain_of_small_tensors_stays_unfused(monkeypatch):
    irregular = np.random.default_rng(0).choice([each.sin, each.cos, each.tanh], 2500)

    def launches(*chains):
        add = Builder()
        for functions, size in chains:
            chain(add, functions, size)
        return len(add.groups())

    assert launches(([each.sin, each.cos] * 1250, 8)) < 50
    assert launches((irregular[:1500], 8)) < 50
    assert 2500 < launches((irregular, 8), (irregular, 20_000)) < 2550
    monkeypatch.setenv("DATAFLOW_DISABLE", "fusion_budget")
    assert launches((irregular, 8)) < 50
