"""A decoder's past stays on the devices, against the same file with its past fed and fetched."""

import numpy as np
import onnxruntime
import pytest

import dataflow as df
from dataflow.ir.attention import AttentionOp
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Slice
from dataflow.primitives.reduction import Reduce
from placement.schedule.program import Launch
from placement.topology import DRIVER
from tests.dataflow.onnx.small import model_of

NUMPY = df.LogicalDevice("CPU", driver="numpy")
RNG = np.random.default_rng(0)
APPENDED = "present = Concat <axis = 2> (past, new)"
# It keeps the last three positions.
SLIDING = """joined = Concat <axis = 2> (past, new)
    present = Slice(joined, from, to, time)"""


def decoder(update=APPENDED):
    """Two heads attend to one head's past, and a sum of all that it has seen is state as well."""
    text = f"""m (int64[B, N] ids, float[B, 1, P, 8] past, float[B, 8] past_sum)
        => (float[B, 2, N, 8] y, float[B, 1, T, 8] present, float[B, 8] present_sum) {{
        rows = Gather(table, ids)
        new = Unsqueeze(rows, one)
        {update}
        heads = Expand(present, two_heads)
        keys = Transpose <perm = [0, 1, 3, 2]> (heads)
        queries = Mul(new, scales)
        scores = MatMul(queries, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, heads)
        seen = ReduceSum <keepdims = 0> (rows, one)
        present_sum = Add(past_sum, seen)
        total = ReduceMean(present_sum)
        y = Add(mixed, total) }}"""
    lists = {"one": [1], "two_heads": [1, 2, 1, 1], "from": [-3], "to": [99], "time": [2]}
    return model_of(text, table=(10, 8), scales=(2, 1, 8), **{x: np.array(lists[x]) for x in lists})


def expected(proto, texts):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    batch = len(texts[0])
    past, total = np.zeros((batch, 1, 0, 8), np.float32), np.zeros((batch, 8), np.float32)
    for ids in texts:
        y, past, total = session.run(None, {"ids": ids, "past": past, "past_sum": total})
        yield y


def ids(*lengths, batch=1):
    return [RNG.integers(10, size=(batch, length)) for length in lengths]


def agree(session, model, proto, texts):
    for text, theirs in zip(texts, expected(proto, texts), strict=True):
        ours = session.run(model.outputs["y"], {model.inputs["ids"]: text})
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("update", [APPENDED, SLIDING], ids=["appended", "sliding"])
@pytest.mark.parametrize("strategy", [None, df.distribute.MirroredStrategy])
def test_it_gives_what_feeding_the_past_does(local_session, update, strategy):
    cache = df.onnx.Cache(16, batch=3)
    model = df.onnx.load(decoder(update), cache=cache)
    assert (list(model.inputs), list(model.outputs)) == (["ids"], ["y"])
    assert sorted(x.op.name for x in df.global_variables()) == ["scales", "table"]
    session = local_session(devices=[NUMPY] * 2, strategy=strategy and strategy())
    for lengths in [(4, 1, 1, 2), (1, 1)]:
        agree(session, model, decoder(update), ids(*lengths, batch=3))
        assert session.run(cache.length) == (
            sum(lengths) if update is APPENDED else min(sum(lengths), 3)
        )
        session.run(cache.reset)


def test_a_token_takes_two_round_trips_at_any_depth(local_session):
    layers = range(4)
    pasts, presents = (
        ", ".join(f"float[1, {name}s, 8] {name}{n}" for n in layers) for name in ("past", "present")
    )
    body = (
        f"""present{n} = Concat <axis = 1> (past{n}, x{n})
        mean{n} = ReduceMean <axes = [1]> (present{n})
        x{n + 1} = Add(x{n}, mean{n})"""
        for n in layers
    )
    text = (
        f"m (float[1, N, 8] x0, {pasts}) => (float[1, N, 8] x4, {presents}) {{ {' '.join(body)} }}"
    )
    model = df.onnx.load(model_of(text), cache=df.onnx.Cache(16))
    session = local_session(devices=[NUMPY])
    for _ in range(5):
        assert (
            session.run(model.outputs["x4"], {model.inputs["x0"]: np.ones((1, 1, 8))}) == 16
        ).all()
    assert session._runner.runs == 2 * 5


def test_no_more_tokens_can_be_taken_back_than_it_holds(local_session):
    cache = df.onnx.Cache(16)
    model, session = df.onnx.load(decoder(), cache=cache), local_session(devices=[NUMPY])
    agree(session, model, decoder(), ids(3, 1, 1))
    session.run(cache.length.assign_sub(6))
    with pytest.raises(df.errors.BadValueError, match="`length` has been set to -1"):
        session.run(model.outputs["y"], {model.inputs["ids"]: [[1]]})


def test_a_step_neither_copies_nor_moves_the_cache(local_session):
    cache = df.onnx.Cache(1000)
    model, session = df.onnx.load(decoder(), cache=cache), local_session(devices=1)
    agree(session, model, decoder(), ids(40, 1, 1, 1))
    schedule = session._runner._last.schedule
    (program,) = schedule.programs
    launches = [step for step in program.steps if isinstance(step, Launch)]
    whole = [
        x.outputs[0]
        for x in launches
        if x.kernel.type_of(x.kernel.outputs[0]) == cache.variables["past"]._type
    ]
    assert [program.buffers[x.buffer].variable for x in whole] == [cache.variables["past"].op.name]
    assert all(
        edge.type.rank < 4 or edge.type.shape[1] == 2
        for edge in schedule.edges
        if DRIVER in edge.destinations
    )


@pytest.mark.parametrize("switch", ["", "attention", "attention,vector_products"])
def test_attention_reads_the_cache_where_it_lies(local_session, monkeypatch, switch):
    monkeypatch.setenv("DATAFLOW_DISABLE", switch)
    model, session = (
        df.onnx.load(decoder(), cache=df.onnx.Cache(100)),
        local_session(devices=[NUMPY]),
    )
    agree(session, model, decoder(), ids(40, 1))
    (program,) = session._runner._last.schedule.programs
    kernels = [step.kernel for step in program.steps if isinstance(step, Launch)]
    assert sum(bool(x.find(MatMul)) for x in kernels) == 2 * ("vector_products" in switch)
    sums = sum(bool(x.find(Slice) and x.find(Reduce)) for x in kernels)
    assert sums == 2 * (switch == "attention")
    if not switch:
        (fused,) = (x for x in kernels if x.find(AttentionOp))
        assert [x.shape.count(100) for x in fused.inputs] == [0, 1]


def test_two_files_share_one_and_a_failed_run_leaves_it_as_it_was(local_session):
    cache, texts = df.onnx.Cache(6), ids(3, 1, 2)
    first = df.onnx.load(decoder(), cache=cache)
    second = df.onnx.load(decoder(), cache=cache, weights=first, name="second")
    session, theirs = local_session(devices=[NUMPY]), list(expected(decoder(), texts))

    def run(model, text):
        return session.run(model.outputs["y"], {model.inputs["ids"]: text})

    run(first, texts[0])
    with pytest.raises(df.errors.InvalidArgumentError, match="Index 12 is outside"):
        run(second, [[12]])
    with pytest.raises(ValueError, match="room for 6 positions, and this run needs 7"):
        run(second, ids(4)[0])
    with pytest.raises(ValueError, match="`batch` is 1, but this run has 2"):
        run(second, ids(1, batch=2)[0])
    for text, y in zip(texts[1:], theirs[1:], strict=True):
        np.testing.assert_allclose(run(second, text), y, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"cache": 16}, TypeError, "is a df.onnx.Cache"),
        (lambda: {"cache": df.onnx.Cache(0)}, ValueError, "`capacity` is at least 1"),
        (lambda: {"cache": df.onnx.Cache(4, pairs={"past": "z"})}, KeyError, "no output named 'z'"),
        (lambda: {"cache": df.onnx.Cache(4, pairs={})}, ValueError, "Give the cache `pairs`"),
        (
            lambda: {"cache": df.onnx.Cache(4), "inputs": {"past_sum": df.zeros([1, 8])}},
            ValueError,
            "is in the cache",
        ),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        df.onnx.load(decoder(), **options())
