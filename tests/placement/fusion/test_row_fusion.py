"""What users' compositions of small ops become: how many kernels, and what they store."""

import numpy as np
import pytest

import dataflow as df
from dataflow.ir.evaluator import evaluate
from dataflow.lowering.request import Request
from dataflow.primitives.movement import Concat, Pad
from dataflow.primitives.reduction import Reduce
from placement.fusion.fuse import fuse

SHAPE = (6, 5, 24)


def lowered(build, shapes):
    with df.Graph().as_default() as graph:
        inputs = [df.placeholder(df.float32, shape) for shape in shapes]
        rng = np.random.default_rng(0)
        request = Request(graph, build(*inputs), {x: rng.normal(size=x.shape) for x in inputs})
    computation = request.lower()
    return computation, evaluate(computation, request.feeds, None).fetches


def groups(build, *shapes):
    computation, _ = lowered(build, shapes)
    return fuse(computation.on_devices(lambda node: 0))


def large_stores(found):
    return sum(x.type.size >= np.prod(SHAPE) for group in found for x in group.outputs)


def normalised(x, scale, axes):
    mean = df.reduce_mean(x, axes, keepdims=True)
    variance = df.reduce_mean(df.square(x - mean), axes, keepdims=True)
    return (x - mean) * df.rsqrt(variance + 1e-5) * scale


def cross_entropy(x, scale):
    labels = df.constant(np.zeros(SHAPE[:-1], int))
    return df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=x)


@pytest.mark.parametrize(
    "layer",
    [lambda x, scale: df.nn.softmax(x), lambda x, scale: normalised(x, scale, -1), cross_entropy],
)
def test_work_on_rows_is_one_kernel_with_its_gradient(layer, monkeypatch):
    def build(x, scale):
        y = layer(x, scale)
        return [y, *df.gradients(y * y, x)]

    (kernel,) = groups(build, SHAPE, SHAPE[-1:])
    assert len(kernel.outputs) == 2
    monkeypatch.setenv("DATAFLOW_DISABLE", "row_fusion")
    assert len(groups(build, SHAPE, SHAPE[-1:])) > 3


def test_a_result_read_across_the_rows_is_stored_first():
    assert len(groups(lambda x: x - df.reduce_sum(x, 1, keepdims=True), (8, 8))) == 1
    assert len(groups(lambda x: x - df.reduce_sum(x, 1), (8, 8))) == 2


def test_one_long_row_is_left_for_all_cores_to_share():
    assert len(groups(df.nn.softmax, (1, 100_000))) > 1


def test_sums_down_the_same_columns_share_a_pass(monkeypatch):
    def moments(x):
        return [df.reduce_mean(x, (0, 1)), df.reduce_mean(x * x, (0, 1))]

    assert len(groups(moments, SHAPE)) == 1
    monkeypatch.setenv("DATAFLOW_DISABLE", "sibling_fusion")
    assert len(groups(moments, SHAPE)) == 2


def test_factoring_leaves_batch_normalisations_gradient_one_pass_of_sums(monkeypatch):
    def build(x, scale, grad):
        return df.gradients(normalised(x, scale, (0, 1)), [x, scale], grad)

    def passes():
        found = groups(build, SHAPE, SHAPE[-1:], SHAPE)
        return sum(bool(group.kernel().find(Reduce)) for group in found)

    factored, (_, values) = passes(), lowered(build, (SHAPE, SHAPE[-1:], SHAPE))
    monkeypatch.setenv("DATAFLOW_DISABLE", "factoring")
    assert factored < passes()
    for got, want in zip(values, lowered(build, (SHAPE, SHAPE[-1:], SHAPE))[1], strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_users_own_sum_keeps_its_scaled_terms():
    _, (total,) = lowered(lambda x: df.reduce_sum((x * 0 + 3e38) / 1000), [SHAPE])
    assert np.isfinite(total)


def test_cheap_values_are_computed_again_and_not_stored(monkeypatch):
    def build(x, w):
        h = x @ w + 1
        y = (0.5 * h * (1 + df.tanh(0.8 * (h + 0.04 * h * h * h)))) @ w
        return df.gradients(y * y, x)

    redone = large_stores(groups(build, SHAPE, (24, 24)))
    monkeypatch.setenv("DATAFLOW_DISABLE", "redo")
    assert redone + 4 <= large_stores(groups(build, SHAPE, (24, 24)))


def test_the_gradient_of_many_slices_is_a_concatenation(monkeypatch):
    def build(x):
        parts = [x[:, start : start + 2] for start in (*range(4, 80, 2), 90, 7, 93)]
        return df.gradients([df.exp(x), *(df.tanh(part) for part in parts)], x)

    computation, (joined,) = lowered(build, [(3, 100)])
    kinds = [type(node.primitive) for node in computation.nodes]
    assert (kinds.count(Concat), kinds.count(Pad)) == (1, 1)
    monkeypatch.setenv("DATAFLOW_DISABLE", "join_pads")
    computation, (added,) = lowered(build, [(3, 100)])
    assert Concat not in [type(node.primitive) for node in computation.nodes]
    np.testing.assert_allclose(joined, added, rtol=1e-6)
