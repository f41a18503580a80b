import numpy as np
import pytest

import dataflow as df
from dataflow.ir.patterns import op, rule, scalar
from dataflow.ir.rewriter import rewrite
from dataflow.lowering.request import Request
from dataflow.primitives import elementwise as each


@rule(op(each.negative, op(each.negative, "x")))
def cancel(emit, node, x):
    return x


@rule(op(each.subtract, "x", "y"), switch="factoring")
def expand(emit, node, x, y):
    return emit(each.add, x, emit(each.negative, y))


@pytest.fixture
def x():
    return df.placeholder(df.float32, [3], name="x")


@pytest.fixture
def lowered(graph, x, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "simplify")
    return lambda *fetches: Request(graph, fetches, {x: np.ones(3)}).lower()


def kinds(computation):
    return [n.primitive.kind for n in computation.nodes if n.inputs and not n.primitive.effect]


def test_what_no_rule_changes_is_the_same_object(x, lowered):
    before = lowered(df.exp(x), df.tanh(df.negative(-x)))
    after = rewrite(before, cancel)
    assert kinds(after) == ["exp", "tanh"]
    assert [n.primitive.kind for n in after.nodes if n in before.nodes][:2] == ["feed", "exp"]
    assert rewrite(after, cancel) is after


def test_new_nodes_take_the_provenance_of_the_one_that_they_replace(x, lowered):
    before = lowered(df.subtract(x, df.exp(x), name="gap")).on_devices(lambda _: 3)
    new = [n for n in rewrite(before, expand).nodes if n.primitive in (each.add, each.negative)]
    assert [(n.origin.name, n.device) for n in new] == [("gap", 3)] * 2


def test_an_op_that_loses_its_node_is_an_alias_of_its_heir(x, lowered):
    twice = df.negative(df.negative(df.exp(x, name="kept"), name="inner"), name="outer")
    assert rewrite(lowered(df.tanh(twice)), cancel).aliases == {"inner": "kept", "outer": "kept"}


@pytest.mark.parametrize("pinned", [0, 1])
def test_an_op_that_asks_for_a_device_keeps_its_node(x, lowered, pinned):
    y = x
    for turn in range(2):
        with df.device("CPU:1" if turn == pinned else None):
            y = -y
    assert kinds(rewrite(lowered(y), cancel)) == ["negative", "negative"]


def test_no_pattern_looks_across_devices(x, lowered):
    before = lowered(df.negative(df.negative(x, name="far")))
    placed = before.on_devices(lambda node: int(node.origin.name == "far"))
    assert rewrite(placed, cancel) is placed


def test_an_exhaustive_pass_rewrites_what_it_emits_and_merges_equal_nodes(x, lowered):
    before = lowered(df.exp(x) - df.negative(df.exp(x)))
    assert kinds(rewrite(before, expand, cancel)) == ["exp", "exp", "negative", "negative", "add"]
    assert kinds(rewrite(before, expand, cancel, exhaustive=True)) == ["exp", "add"]


def test_a_repeated_name_is_one_node_and_a_scalar_has_its_value(x, lowered):
    square = rule(op(each.multiply, "x", "x"))(lambda emit, node, x: emit(each.exp, x))
    halve = rule(op(each.divide, "x", scalar(2)))(lambda emit, node, x: x)
    after = rewrite(lowered(x * x, x * df.tanh(x), x / 2, x / 3), square, halve)
    assert kinds(after) == ["exp", "tanh", "multiply", "divide"]


def test_a_rule_can_be_switched_off(x, lowered, monkeypatch):
    before = lowered(x - x)
    monkeypatch.setenv("DATAFLOW_DISABLE", "factoring")
    assert rewrite(before, expand) is before


def test_a_rule_that_changes_a_type_is_caught(x, lowered):
    wrong = rule(op(each.exp))(lambda emit, node: emit.constant(np.float32([1])))
    with pytest.raises(AssertionError, match="changed a type"):
        rewrite(lowered(df.exp(x)), wrong)
