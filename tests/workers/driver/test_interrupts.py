"""Ctrl-C at each moment at which Python would deliver it, one after another."""

import signal
import sys
from itertools import count
from unittest.mock import Mock

import numpy as np
import pytest

import dataflow as df
from tests.workers.schedules import copies
from workers.support.interrupts import uninterrupted

# Python drops an interrupt that comes as it disposes of a generator.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
NUMPY = df.LogicalDevice("CPU", driver="numpy")


def interrupted(action, moment):
    """The KeyboardInterrupt that ended `action` at that moment, or None if it ended sooner.

    Python runs signal handlers as a function begins, and after a call into C.
    """
    moments, reached = count(), []

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(moments) == moment:
            reached.append(True)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    try:
        sys.setprofile(profile)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return KeyboardInterrupt("in a finaliser") if reached else None


def every_moment(action, stride=1):
    for moment in count(0, stride):
        # A notebook keeps the traceback, and with it whatever the frames held.
        error = interrupted(action, moment)
        yield
        if error is None:
            assert moment > 20
            return


class Counters:
    """Two variables that every step raises together."""

    def __init__(self):
        self.x = df.placeholder(df.float32, [None])
        self.a, self.b = df.Variable([0.0], name="a"), df.Variable([0.0], name="b")
        self.step = df.group(*(v.assign_add([df.reduce_mean(self.x)]) for v in (self.a, self.b)))
        self.feeds = {self.x: np.ones(4, np.float32)}

    def check(self, session):
        before = session.run([self.a, self.b])
        session.run(self.step, self.feeds)
        after = copies(session._runner, "a") + copies(session._runner, "b")
        assert before[0] == before[1] and set(after) == {before[0][0] + 1}


def test_a_run_that_never_began_leaves_its_batch(local_session, monkeypatch):
    drawn = df.data.Dataset.range(9).make_one_shot_iterator().get_next()
    step = [drawn, df.Variable(0).assign_add(1)]
    session = local_session(devices=[NUMPY])
    assert session.run(step) == [0, 1]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session._dispatcher, "run", Mock(side_effect=KeyboardInterrupt))
        session.run(step)
    assert session.run(step) == [1, 2]


def test_each_batch_of_two_iterators_counts_once(local_session):
    numbers = df.data.Dataset.range(10_000)
    drawn = [numbers.make_one_shot_iterator().get_next() for _ in range(2)]
    steps = df.Variable(np.int64(0))
    step = [*drawn, steps.assign_add(1) - 1]
    session = local_session(devices=[NUMPY])
    session.run(step)
    for _ in every_moment(lambda: session.run(step)):
        first, second, expected = session.run(step)
        assert first == second == expected


def test_a_steady_run(local_session):
    model = Counters()
    session = local_session(devices=[NUMPY] * 2, strategy=df.distribute.MirroredStrategy())
    model.check(session)
    for _ in every_moment(lambda: session.run(model.step, model.feeds)):
        model.check(session)


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.long)])
def test_a_restore_and_the_run_that_moves_its_values(stride, local_session):
    model = Counters()
    session = local_session(devices=[NUMPY] * 2, strategy=df.distribute.MirroredStrategy())
    model.check(session)

    def restore_and_run():
        session._assign_variables(dict.fromkeys("ab", np.zeros(1, np.float32)))
        session.run(model.step, model.feeds)

    for _ in every_moment(restore_and_run, stride):
        model.check(session)


@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("disabled", ["", "worker_control"])
def test_a_loop(stride, disabled, local_session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", disabled)

    def body(i):
        with df.control_dependencies([model.a.assign_add([1.0]), model.b.assign_add([1.0])]):
            return i + 1

    model = Counters()
    loop = df.while_loop(lambda i: df.cast(i, df.float32) < 2 + 0 * model.a[0], body, [0])
    session = local_session(devices=[NUMPY] * 2, strategy=df.distribute.MirroredStrategy())
    session.run(loop)
    for _ in every_moment(lambda: session.run(loop), stride):
        assert session.run(loop) == 2
        model.check(session)


def test_a_deferred_interrupt_comes_as_the_block_ends():
    done = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
            done.append("inner")
        done.append("outer")
    assert done == ["inner", "outer"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
