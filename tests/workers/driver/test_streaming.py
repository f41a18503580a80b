"""State passes through the script in bounded pieces. Its arrays are counted by tracemalloc."""

import gc
import os
import tracemalloc
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import safetensors.numpy

import dataflow as df
from dataflow.support import file_arrays, spool
from tests.dataflow.oracle import Oracle
from tests.formats import programs
from tests.workers.killing import Killer
from workers.driver import transfers
from workers.driver.replay import feed_log

# OpenCL's buffers are not Python's, and so are not counted.
CPU = df.LogicalDevice("CPU")
SIDE = 1024
STATE = 2 * SIDE * SIDE * 4


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(spool, "HEAP_BYTES", 1 << 12)
    monkeypatch.setattr(transfers, "WINDOW_BYTES", 1 << 17)
    monkeypatch.setattr(feed_log, "_ARRAY_BYTES", 1 << 17)
    monkeypatch.setattr(file_arrays, "BLOCK_BYTES", 1 << 17)


@contextmanager
def streaming():
    """Less than one variable is in the script at any moment."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < STATE / 2
    finally:
        tracemalloc.stop()


def test_saving_restoring_recovering_and_moving(local_session, tmp_path):
    variables = []
    for device in range(2):
        with df.device(f"CPU:{device}"):
            variables.append(df.Variable(df.random_uniform([SIDE, SIDE]), name=f"v{device}"))
    step, saver = [x.assign(x * 2).op for x in variables], df.train.Saver()
    session = local_session(devices=[CPU] * 2)
    session.run(step)
    saved = session.run(variables)
    with streaming():
        path = saver.save(session, tmp_path / "model")
    file = f"{path}.safetensors"
    np.testing.assert_equal(
        safetensors.numpy.load_file(file), dict(zip(("v0", "v1"), saved, strict=True))
    )
    session.run(step)
    with streaming():
        saver.restore(session, path)
        with open(file, "r+b") as overwritten:
            overwritten.truncate(100)
        os.remove(file)
        session.run(step)
        Killer(session).now(1)
        with pytest.warns(UserWarning, match="a snapshot and 1 run. No step was lost"):
            session.run(step)
        session.update_devices([CPU] * 3)
        session.run(step)
    np.testing.assert_array_equal(session.run(variables), np.array(saved) * 8)


@pytest.mark.parametrize(
    "strategy", [df.distribute.ShardedStrategy(tensor_parallel=k) for k in (1, 3)], ids=repr
)
def test_pieces_on_any_axis_are_saved_and_restored_under_other_cuts(
    strategy, local_session, tmp_path
):
    x = df.placeholder(df.float32, [None, 200])
    first, second = (df.Variable(df.random_normal(shape)) for shape in ([200, 700], [700, 200]))
    step = df.train.MomentumOptimizer(1e-3, 0.9).minimize(
        df.reduce_mean(df.tanh(x @ first) @ second)
    )
    feeds, saver = {x: np.ones((6, 200), np.float32)}, df.train.Saver()
    device, state = df.LogicalDevice("CPU", driver="numpy"), df.global_variables()
    cut = local_session(devices=[device] * 3, strategy=strategy)
    other = local_session(devices=[device] * 2, strategy=df.distribute.ShardedStrategy())
    for source, target in (cut, other), (other, cut):
        source.run(step, feeds)
        assert any(home.regions for home in source._runner.variables.homes().values())
        saver.restore(target, saver.save(source, tmp_path / "model"))
        target._runner.variables.arrange(target.plan(step, feeds)._schedule)
        np.testing.assert_equal(target.run(state), source.run(state))


def test_a_variable_is_saved_under_each_of_its_names(local_session, tmp_path):
    v, session = df.Variable(df.random_normal([3000])), local_session(devices=[CPU])
    session.run(v.assign(v + 1))
    path = df.train.Saver({"a": v, "b": v}).save(session, tmp_path / "model")
    for name in "ab":
        np.testing.assert_array_equal(df.train.load_variable(path, name), session.run(v))


def test_a_models_weights_stream_before_its_first_session_and_after_its_last(tmp_path):
    def built():
        return df.Sequential([df.Input([SIDE]), *(df.layers.Dense(SIDE) for _ in range(2))])

    x = np.ones((2, SIDE), np.float32)
    with programs.models_on_numpy():
        with df.Graph().as_default():
            trained = built()
            trained.compile("sgd", "mse")
            trained.fit(x, x, verbose=0)
            expected = trained.predict(x, verbose=0)
            with streaming():
                trained.close()
                trained.save_weights(tmp_path / "weights")
        with df.Graph().as_default():
            fresh = built()
            with streaming():
                fresh.load_weights(tmp_path / "weights")
                fresh.save_weights(tmp_path / "again")
            for name in "weights", "again":
                fresh.load_weights(tmp_path / name)
                os.remove(tmp_path / name)
                np.testing.assert_array_equal(fresh.predict(x, verbose=0), expected)
            fresh.close()


def test_weights_that_are_loaded_over_others_before_any_session_free_them(tmp_path):
    model = df.Sequential([df.Input([64]), df.layers.Dense(64, use_bias=False)])
    for number in range(4):
        model.set_weights([np.full((64, 64), number)])
        model.save_weights(tmp_path / str(number))
    model.load_weights(tmp_path / "1")
    # An op that reads one of the values keeps it.
    doubled = model.weights[0].initial_value * 2
    model.load_weights(tmp_path / "0")
    gc.collect()
    before = psutil.Process().num_fds()
    for number in 1, 2, 3:
        model.load_weights(tmp_path / str(number))
    assert psutil.Process().num_fds() <= before
    found = Oracle().run([model.weights[0], doubled])
    np.testing.assert_equal(found, [np.full((64, 64), 3), np.full((64, 64), 2)])


def test_a_saved_model_is_written_and_loaded(local_session, tmp_path):
    x = hidden = df.placeholder(df.float32, [2, SIDE])
    for _ in range(2):
        hidden = df.layers.Dense(SIDE)(hidden)
    session, ones = local_session(devices=[CPU]), np.ones((2, SIDE), np.float32)
    session.run(df.train.GradientDescentOptimizer(1e-3).minimize(df.reduce_mean(hidden)), {x: ones})
    expected = session.run(hidden, {x: ones})
    # The first call in a process builds the table of ops.
    df.saved_model.save(session, tmp_path, {"x": x}, {"y": x})
    for frozen in True, False:
        with streaming():
            df.saved_model.save(session, tmp_path, {"x": x}, {"y": hidden}, frozen=frozen)
    with df.Graph().as_default():
        other = local_session(devices=[CPU])
        with streaming():
            model = df.saved_model.load(tmp_path)
            os.truncate(tmp_path / "saved_model.safetensors", 0)
            found = other.run(model.outputs["y"], {model.inputs["x"]: ones})
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
