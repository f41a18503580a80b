"""Batches that can be foreseen reach a GPU before their steps, and nothing else changes."""

import subprocess
import sys
import threading
from collections import Counter
from functools import partial

import numpy as np
import pytest

import dataflow as df
from placement.schedule.program import Recv, values_written
from workers.backends.gpu import GpuBackend
from workers.runtime.early_uploads import EarlyUploads
from workers.session import LocalSession
from workers.transport.base import WINDOW_BYTES
from workers.transport.feed_ring import SMALLEST_AHEAD

ROWS, WIDTH, BATCHES = 4, SMALLEST_AHEAD // 8, 8
DATA = np.random.default_rng(0).integers(-99, 99, (BATCHES * ROWS, WIDTH)).astype(np.float32)
EXPECTED = DATA.reshape(BATCHES, ROWS, WIDTH)


@pytest.fixture
def uploads(simulated_gpus, monkeypatch):
    """Counts the large uploads: those of a run's own feed, and those of the next run's."""
    counts, state = Counter(), threading.local()
    start_write, upload_next = GpuBackend.start_write, EarlyUploads.upload_next

    def counted(self, memory, array):
        if array.nbytes >= SMALLEST_AHEAD:
            counts[getattr(state, "kind", "late")] += 1
        start_write(self, memory, array)

    def early(self):
        state.kind = "early"
        upload_next(self)
        state.kind = "late"

    simulated_gpus(2)
    monkeypatch.setattr(GpuBackend, "start_write", counted)
    monkeypatch.setattr(EarlyUploads, "upload_next", early)
    return counts


def batches():
    return df.data.Dataset.from_tensor_slices(DATA).batch(ROWS, drop_remainder=True)


def stepping(dataset):
    """A step that counts itself, and gives its batch back doubled."""
    count = df.Variable(0.0)
    return [dataset.make_one_shot_iterator().get_next() * 2, count.assign_add(1.0)], count


def whole_pass(session, step):
    for number, batch in enumerate(EXPECTED, 1):
        doubled, count = session.run(step)
        np.testing.assert_array_equal(doubled, 2 * batch)
        assert count == number
    with pytest.raises(df.errors.OutOfRangeError):
        session.run(step)


@pytest.mark.parametrize("gpus", [1, 2])
def test_all_but_an_iterator_s_first_two_batches_come_early(uploads, local_session, gpus):
    strategy = df.distribute.MirroredStrategy(shares=[1] * gpus)
    session = local_session(devices=[f"GPU:{n}" for n in range(gpus)], strategy=strategy)
    whole_pass(session, stepping(batches().map(lambda x: x + 0))[0])
    assert uploads == {"late": 2 * gpus, "early": (BATCHES - 2) * gpus}


def test_it_can_be_switched_off(uploads, local_session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "feeds_ahead")
    whole_pass(local_session(devices=["GPU:0"]), stepping(batches())[0])
    assert uploads == {"late": BATCHES}


def test_whatever_comes_between_steps_each_gets_its_own_batch(uploads, local_session):
    iterator = batches().repeat().make_initializable_iterator()
    batch, fails = iterator.get_next(), df.placeholder_with_default(0, [])
    step, large = batch * df.gather([2.0], fails), df.Variable(np.tile(DATA, (3, 1)))
    session, number = local_session(devices=["GPU:0"]), 0

    def fail():
        with pytest.raises(df.errors.InvalidArgumentError):
            session.run(step, {fails: 1})
        return number + 1

    def restart():
        session.run(iterator.initializer)
        return 0

    def fed_instead():
        np.testing.assert_array_equal(session.run(step, {batch: DATA[:4], fails: 0}), 2 * DATA[:4])
        return number

    def read():
        session._read_variables([large.op.name])
        return number

    def other_run():
        np.testing.assert_array_equal(session.run(large)[:32], DATA + 1)
        return number

    session.run(large.assign(large + 1).op)
    for between in (read, other_run, fail, restart, fed_instead, read):
        for _ in range(4):
            np.testing.assert_array_equal(session.run(step, {fails: 0}), 2 * EXPECTED[number % 8])
            number += 1
        number = between()
    assert uploads["early"] >= 12


def test_an_interrupted_step_keeps_its_batch(uploads, local_session, monkeypatch):
    (step, count), session = stepping(batches()), local_session(devices=["GPU:0"])
    for _ in range(3):
        session.run(step)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dataflow.data.iterators.may_take_early", interrupt)
        session.run(step)
    for number in range(int(session.run(count)), BATCHES):
        np.testing.assert_array_equal(session.run(step)[0], 2 * EXPECTED[number])


def test_ctrl_c_after_another_plan_s_feeds_are_copied_spoils_no_batch(
    uploads, local_session, monkeypatch
):
    (step, _), session = stepping(batches()), local_session(devices=["GPU:0"])
    large = df.placeholder(df.float32, [WINDOW_BYTES // 4 + DATA.size])
    other = partial(session.run, df.reduce_max(large), {large: np.ones(large.shape, np.float32)})

    def interrupt(*_):
        raise KeyboardInterrupt

    other()
    for number, batch in enumerate(EXPECTED):
        if number == 4:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(session._runner._transport, "attend", interrupt)
                other()
        np.testing.assert_array_equal(session.run(step)[0], 2 * batch)


@pytest.mark.parametrize("kind", ["generator", "function", "py_func"])
def test_the_user_s_python_runs_no_sooner_than_before(uploads, local_session, kind):
    seen = []

    def noted(x):
        seen.append(None)
        return np.asarray(x)

    if kind == "generator":
        dataset = df.data.Dataset.from_generator(lambda: map(noted, EXPECTED), df.float32)
    elif kind == "function":
        dataset = batches().map(noted)
    else:
        dataset = batches().map(lambda x: df.py_func(noted, [x], df.float32))
    (step, _), session = stepping(dataset), local_session(devices=["GPU:0"])
    seen.clear()
    for number in range(4):
        np.testing.assert_array_equal(session.run(step)[0], 2 * EXPECTED[number])
        assert len(seen) == number + 1


def test_prefetched_batches_come_early_but_none_is_waited_for(uploads, local_session):
    stalled, resumed = threading.Event(), threading.Event()

    def generate():
        yield from EXPECTED[:4]
        stalled.set()
        assert resumed.wait(60)
        yield EXPECTED[4]
        raise ZeroDivisionError

    dataset = df.data.Dataset.from_generator(generate, df.float32, [ROWS, WIDTH]).prefetch(1)
    (step, _), session = stepping(dataset), local_session(devices=["GPU:0"])
    for number in range(5):
        np.testing.assert_array_equal(session.run(step)[0], 2 * EXPECTED[number])
        assert stalled.wait(60)
        if number == 3:
            resumed.set()
    with pytest.raises(ZeroDivisionError):
        session.run(step)
    assert uploads["early"] >= 1


@pytest.mark.parametrize("data", ["arrays", "dataset"])
def test_fit_and_predict_give_the_same_bits(uploads, monkeypatch, data):
    # Doubles are narrowed on the way.
    x, y = DATA.astype(np.float64) / 1e4, DATA[:, :1] / 99

    def trained(disabled):
        monkeypatch.setenv("DATAFLOW_DISABLE", f"ray,{disabled}")
        with df.Graph().as_default():
            df.set_random_seed(0)
            model = df.Sequential([df.layers.Lambda(lambda x: x[:, :8]), df.layers.Dense(1)])
            model.compile("sgd", "mse")
            given = {"x": x, "y": y, "batch_size": ROWS}
            if data == "dataset":
                given = {"x": df.data.Dataset.from_tensor_slices((x, y)).shuffle(32, 0).batch(ROWS)}
            losses = model.fit(**given, epochs=2, verbose=0, devices=["GPU:0"]).history["loss"]
            outputs = model.predict(x, ROWS, verbose=0)
            model.close()
            return [*losses, *outputs.ravel()]

    found = trained("")
    assert uploads == {"late": 3 * 2, "early": 3 * (BATCHES - 2)}
    assert found == trained("feeds_ahead")


def test_a_fed_array_is_uploaded_into_memory_that_no_earlier_kernel_uses(uploads, local_session):
    x, late = (df.placeholder(df.float32, [512, 512]) for _ in range(2))
    result, feeds = df.tanh(x @ x) @ x @ x @ x @ late, dict.fromkeys((x, late), np.eye(512))
    (program,) = local_session(devices=["GPU:0"]).plan(result, feeds)._schedule.programs
    *_, at = (at for at, step in enumerate(program.steps) if isinstance(step, Recv))
    earlier = {y.buffer for step in program.steps[:at] for y in values_written(step)}
    assert len(earlier) > 2 and program.steps[at].value.buffer not in earlier


def test_on_a_driver_whose_queues_are_asynchronous(rusticl):
    quick = rusticl | {"DATAFLOW_DISABLE": "self_test,calibration"}
    subprocess.run([sys.executable, "-m", __name__], env=quick, check=True, timeout=300)


if __name__ == "__main__":
    with LocalSession(devices=["GPU:0"]) as opened:
        assert opened.devices[0].driver == "rusticl"
        whole_pass(opened, stepping(batches())[0])
        assert any(x.ahead.edges for x in opened._runner.loader._loaded.values())
