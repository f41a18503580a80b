"""Variables go between the caller's arrays and the devices through a window, with no other copy."""

import tracemalloc

import numpy as np
import pytest

import dataflow as df
from tests.placement.strategies.test_mirrored import Deep
from tests.workers.driver.test_interrupts import Counters, every_moment
from tests.workers.driver.test_mishaps import failing, inject_after_commit
from workers.driver import transfers
from workers.driver.worker_group import WorkerGroup

NUMPY = df.LogicalDevice("CPU", driver="numpy")
MIRRORED = df.distribute.MirroredStrategy


@pytest.fixture
def calls(monkeypatch):
    """Each call to the workers, with the bytes that went or came in it."""
    made, call = [], WorkerGroup.call

    def recorded(self, method, arguments):
        answers = call(self, method, arguments)
        carried = [x for each in arguments.values() for x in each] + [*answers.values()]
        made.append((method, sum(x.nbytes for x in carried if isinstance(x, np.ndarray))))
        return answers

    monkeypatch.setattr(WorkerGroup, "call", recorded)
    return made


@pytest.mark.parametrize("kind", ["CPU", "GPU"])
@pytest.mark.parametrize("window", [1024, 70_016, 1 << 20])
def test_arrays_of_any_strides_go_and_come_back(
    window, kind, local_session, simulated_gpus, monkeypatch
):
    simulated_gpus(1)
    monkeypatch.setattr(transfers, "WINDOW_BYTES", window)
    rng = np.random.default_rng(0)
    arrays = {
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), np.float32),
        "flags": rng.random(1001) < 0.5,
        "transposed": rng.normal(size=(301, 3, 41)).astype(np.float32).T,
        "stepped": rng.integers(9, size=(50, 700))[::-2, ::3],
        "repeated": np.broadcast_to(np.float16(3), (7, 9)),
    }
    worker_group = local_session(devices=[df.LogicalDevice(kind), NUMPY])._runner.worker_group
    transfers.write(worker_group, [transfers.Upload((0, 1), *pair) for pair in arrays.items()])
    for device in 0, 1:
        found = {name: np.empty(x.shape, x.dtype, order="F") for name, x in arrays.items()}
        transfers.read(worker_group, [transfers.Download(device, *x) for x in found.items()])
        np.testing.assert_equal(found, arrays)


def test_given_weights_are_neither_copied_nor_sent_in_a_call(local_session, calls):
    weights = np.random.default_rng(0).random((3000, 2000), np.float32)
    v, x = df.Variable(weights, name="v"), df.placeholder(df.float32, [None])
    step = v.assign_add(df.fill(v.shape, df.reduce_mean(x))).op
    intel = df.LogicalDevice("CPU", driver="intel")
    session, found = local_session(devices=[intel] * 2, strategy=MIRRORED()), np.empty_like(weights)
    session.plan(step, {x: [1, 1]})
    tracemalloc.start()
    try:
        session.run(step, {x: [1, 1]})
        session._copy_from_variables({"v": found})
        session._copy_to_variables({"v": found})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(found, weights + 1)
    assert peak < weights.nbytes / 4 and sum(nbytes for _, nbytes in calls) == 0


def test_a_write_in_place_takes_one_call_and_disturbs_no_plan(local_session, calls):
    model, session = Counters(), local_session(devices=[NUMPY] * 2, strategy=MIRRORED())
    model.check(session)
    calls.clear()
    version, own = session._runner.variables.version, np.full(1, 5, np.float32)
    session._copy_to_variables({"a": own, "b": own})
    own[:] = 0
    session.run(model.step, model.feeds)
    session._copy_from_variables({"b": own})
    assert [method for method, _ in calls] == ["write_variables", "read_variables"]
    assert own == 6 and session._runner.variables.version == version
    model.check(session)


def test_a_write_in_place_reaches_what_is_derived_from_a_weight_and_its_spare(local_session):
    w = df.Variable(df.ones([70, 70]), name="w")
    total = df.reduce_sum(df.matmul(df.transpose(w) * 2, df.random_uniform([70, 1], 1, 1.00001)))
    session = local_session(devices=[NUMPY] * 2, strategy=MIRRORED())
    session.run(step := df.Variable(0.0).assign_add(1.0))
    for value in 1, 2, 3:
        session._copy_to_variables({"w": np.full((70, 70), value, np.float32)})
        assert session.run(total) == pytest.approx(9800 * value, rel=1e-3)
    session.run(step)
    inject_after_commit(
        session, session._runner.variables.homes()["w"].devices[0], failing(OSError)
    )
    with pytest.warns(UserWarning, match="No step was lost"):
        session.run(step)
    assert (session.run(w) == 3).all()


def test_a_write_in_place_reaches_each_piece(local_session):
    model = Deep(width=128, layers=2)
    session = local_session(devices=[NUMPY] * 2, strategy=MIRRORED(shard_optimizer=True))
    session.run(df.train.AdamOptimizer().minimize(model.loss), model.feeds())
    pieced = [name for name, home in session._runner.variables.homes().items() if home.regions]
    given = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)
    session._copy_to_variables(dict.fromkeys(pieced, given))
    assert pieced and session._runner.variables.homes().keys() >= set(pieced)
    np.testing.assert_equal(session._read_variables(pieced), dict.fromkeys(pieced, given))


def test_a_dropped_variable_is_freed_and_starts_again(local_session):
    v, session = df.Variable(df.zeros([1 << 18]), name="v"), local_session(devices=[NUMPY])
    step = df.reduce_max(v.assign_add(df.ones_like(v)))
    assert [session.run(step), session.run(step)] == [1, 2]
    group = session._runner.worker_group
    memory = group.handles[0]._call.__self__._worker_sessions[group.session]._memory
    assert memory.held >= v._type.nbytes
    session._drop_variables(["v"])
    assert memory.held == 0 and session.run(step) == 1


def test_an_array_of_another_type_is_refused(local_session):
    df.Variable([1.0, 2.0], name="v")
    session = local_session(devices=[NUMPY])
    for copy in session._copy_to_variables, session._copy_from_variables:
        for wrong in np.zeros(2), np.zeros(3, np.float32):
            with pytest.raises(ValueError, match=r"'v' is float32\[2\], and its array float"):
                copy({"v": wrong})


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_write_in_place_changes_all_or_none(local_session):
    model, session = Counters(), local_session(devices=[NUMPY] * 2, strategy=MIRRORED())
    model.check(session)
    zeros = dict.fromkeys("ab", np.zeros(1, np.float32))
    for _ in every_moment(lambda: session._copy_to_variables(zeros), 7):
        model.check(session)
