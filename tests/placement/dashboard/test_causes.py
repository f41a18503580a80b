"""The whole run's time by cause. Sleeps give lower bounds, and the wall clock an upper one."""

import time

import numpy as np
import pytest

import dataflow as df
from placement.dashboard.causes import whole_run
from placement.dashboard.reader import Logs
from tests.placement.strategies.models import numpy_devices
from workers.driver.runner import Runner

STEPS, SLEEP = 4, 0.1
ROWS = np.ones((2, 3), np.float32)


def slow(value):
    time.sleep(SLEEP)
    return value


def batches():
    return map(slow, [ROWS] * STEPS)


def from_a_dataset(open_session):
    dataset = df.data.Dataset.from_generator(batches, df.float32, ROWS.shape)
    total = df.reduce_sum(df.data.make_one_shot_iterator(dataset).get_next())
    with open_session() as sess:
        for _ in range(STEPS):
            sess.run(total)


def from_fit(open_session):
    model = df.Sequential([df.layers.Dense(3)])
    model.compile("sgd", "mse")
    with open_session():
        # It takes the first batch before it begins.
        model.fit(((x, x) for x in (y for each in ([ROWS], batches()) for y in each)), verbose=0)


def from_the_script(open_session):
    x = df.placeholder(df.float32, [None, 3])
    total = df.reduce_sum(x)
    with open_session() as sess:
        sess.run(total, {x: ROWS})
        for batch in batches():
            sess.run(total, {x: batch})


def from_a_py_func(open_session):
    x = df.placeholder(df.float32, [None, 3])
    total = df.reduce_sum(df.py_func(slow, [x * 2], df.float32))
    with open_session() as sess:
        for _ in range(STEPS):
            sess.run(total, {x: ROWS})


@pytest.fixture
def account(local_session, tmp_path):
    def account(script):
        began = time.monotonic()
        script(lambda: local_session(devices=numpy_devices(1), logdir=tmp_path))
        elapsed, found = time.monotonic() - began, whole_run(Logs(tmp_path).runs()[0])
        assert found.seconds <= elapsed
        return {x.name: x.seconds for x in found.causes}, [x.text for x in found.findings]

    return account


@pytest.mark.parametrize(
    ("script", "cause", "words"),
    [
        (from_a_dataset, "input", "Waiting for input"),
        (from_fit, "input", "Waiting for input"),
        (from_the_script, "between", "The script, between steps"),
        (from_a_py_func, "python", "Python functions"),
    ],
)
def test_a_wait_is_charged_to_its_cause(account, script, cause, words):
    seconds, findings = account(script)
    assert seconds[cause] >= STEPS * SLEEP
    assert any(text.startswith(words) for text in findings)


def test_fetching_a_steps_times_is_not_charged_to_the_devices(account, monkeypatch):
    times = Runner.times
    monkeypatch.setattr(Runner, "times", lambda self: slow(times(self)))
    seconds, _ = account(from_the_script)
    assert seconds["recording"] >= 2 * SLEEP


def test_a_new_shape_at_each_step_is_named(account):
    def script(open_session):
        x = df.placeholder(df.float32, [None, 3])
        total = df.reduce_sum(df.tanh(x))
        with open_session() as sess:
            for rows in range(1, 9):
                sess.run(total, {x: np.ones((rows, 3))})

    seconds, findings = account(script)
    assert {"planning", "compiling", "warming"} <= seconds.keys() and "devices" not in seconds
    assert findings[0].startswith("8 of 8 steps had a new shape or plan.")


def test_a_last_checkpoint_counts_and_what_follows_the_last_step_does_not(account, tmp_path):
    def script(open_session):
        step = df.Variable(0.0).assign_add(1.0)
        with open_session() as sess:
            sess.run(step)
            df.train.Saver().save(sess, tmp_path / "model")
            time.sleep(SLEEP)

    seconds, _ = account(script)
    assert "saving" in seconds and "between" not in seconds
