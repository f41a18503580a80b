"""Runs on enough threaded workers that the start, the reports and the commit all have relays."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from dataflow.core.device_names import DeviceName
from placement.cost.simulate import simulate
from placement.schedule.program import Commit, HostCall, Recv, Send
from placement.schedule.trees import spanning_tree
from placement.topology import DRIVER, Device, Link, Topology
from tests.placement.made_up import cpus, schedule_of
from tests.workers.driver.test_mishaps import NUMPY
from tests.workers.schedules import Hook, copies, running
from workers.backends.numpy import NumpyBackend
from workers.planning.topology import linked
from workers.transport import one_host
from workers.transport.base import ALL_DONE, EDGE, START, START_TIMED
from workers.transport.mesh import MeshDriverEnd

COUNT = 12
# Messages so dear that no node should have more than a few children.
NARROW = Link(latency=0.0, handling_seconds=1e-3)
ROWS = np.arange(4.0 * COUNT, dtype=np.float32).reshape(COUNT, 4)


def hosts(count, each):
    names = (DeviceName(n // each, "GPU", n % each) for n in range(count))
    topology = Topology(tuple(Device(name, host=str(name.task)) for name in names))
    return linked(topology, dict.fromkeys(range(1, count // each), Link(50e-6, 1e10, 25e-6)))


def step():
    """Adds the rows' sum to `v`, and gives each row times the old `v`."""
    v, x = df.Variable(df.zeros([4]), name="v"), df.placeholder(df.float32, [None, 4])
    return [x * v, v.assign_add(df.reduce_sum(x, 0)).op], x


@pytest.fixture
def schedule():
    fetches, x = step()
    topology = replace(cpus(COUNT), default_link=NARROW)
    topology = replace(topology, driver=replace(topology.driver, device_seconds=1e-3))
    return schedule_of(fetches, {x: ROWS}, topology, replicated=True)


def as_three_hosts(call, devices):
    """Each has its own shared memory, and the trees cross between them at every level."""
    places = {DRIVER: "0"} | {device: str((device + 1) % 3) for device in devices}
    return MeshDriverEnd(places, dict.fromkeys(places, "127.0.0.1"), call, patience=60)


@pytest.fixture(params=["one host", "three hosts"])
def workers(request, monkeypatch):
    if request.param == "three hosts":
        monkeypatch.setattr(one_host, "driver_end", as_three_hosts)
    return [NumpyBackend() for _ in range(COUNT)]


def with_hook(schedule, device, at, function):
    programs = list(schedule.programs)
    steps = list(programs[device].steps)
    steps.insert(at, HostCall(Hook(function), (), (), (), "hook"))
    programs[device] = replace(programs[device], steps=tuple(steps))
    return replace(schedule, programs=tuple(programs))


def roles(schedule):
    """The leader, an inner node of the votes, one of the start, and a leaf of both."""
    leader, voting, *_ = schedule.commit_tree.children
    starting = [x for x in schedule.start_tree.children if x != DRIVER][-1]
    leaves = set(range(COUNT)) - {*schedule.commit_tree.children, *schedule.start_tree.children}
    return leader, voting, starting, max(leaves)


def moments(schedule, device):
    """Before all its work, and before each signal up to its own vote or decision."""
    steps = schedule.programs[device].steps
    signals = [n for n, x in enumerate(steps) if isinstance(x, Send | Recv) and not x.value]
    return [0, *signals[: 1 + [type(steps[n]) for n in signals].index(Send)]]


@pytest.mark.parametrize("topology", [cpus(2), cpus(4), hosts(4, 1), hosts(4, 2)])
def test_a_few_devices_have_no_relays(topology):
    assert spanning_tree(DRIVER, range(len(topology.devices)), topology).is_flat


def test_a_tree_enters_each_host_once_and_its_time_grows_as_a_logarithm(monkeypatch):
    topology = hosts(256, 4)
    tree = spanning_tree(0, range(1, 256), topology)
    assert sorted(tree.subtree(0)) == list(range(256))
    crossings = [x // 4 for x, parent in tree.parents().items() if x // 4 != parent // 4]
    assert sorted(crossings) == list(range(1, 64))
    assert tree.seconds(topology) < 2.5 * spanning_tree(0, range(1, 32), topology).seconds(topology)
    monkeypatch.setenv("DATAFLOW_DISABLE", "control_tree")
    assert spanning_tree(0, range(1, 256), topology).is_flat


def test_the_simulator_follows_the_trees(monkeypatch):
    fetches, x = step()
    arguments = fetches, {x: np.zeros((64, 4))}, (topology := hosts(64, 4))
    by_trees = simulate(schedule_of(*arguments, replicated=True), topology).seconds
    monkeypatch.setenv("DATAFLOW_DISABLE", "control_tree")
    flat = simulate(schedule_of(*arguments, replicated=True), topology).seconds
    assert by_trees < flat - 64 * 25e-6


def test_the_driver_speaks_to_a_few_and_gets_every_fetch(schedule, workers):
    with running(workers) as runner:
        transport, sent, heard = runner._transport, [], []
        post, receive = transport.post, transport.receive
        transport.post = lambda *message: (sent.append(message[:2]), post(*message))
        transport.receive = lambda wait: [heard.append(x[0]) or x for x in receive(wait)]
        for count in range(3):
            (got,) = runner.run(schedule, [ROWS], timed=count == 2)
            np.testing.assert_array_equal(got, ROWS * count * ROWS.sum(0))
        tops = schedule.start_tree.below(DRIVER)
        assert len(tops) <= 4
        assert sent == [(x, START) for x in tops] * 2 + [(x, START_TIMED) for x in tops]
        assert heard == [ALL_DONE] * 3 * len(tops)
        assert copies(runner) == [3 * ROWS[:, 0].sum()] * COUNT


def test_an_error_anywhere_before_a_vote_changes_no_replica(schedule, workers):
    with running(workers) as runner:
        cases = [(x, at) for x in roles(schedule) for at in moments(schedule, x)]
        for count, (device, at) in enumerate(cases):
            with pytest.raises(ZeroDivisionError):
                runner.run(with_hook(schedule, device, at, lambda: 1 / 0), [ROWS])
            (got,) = runner.run(schedule, [ROWS])
            np.testing.assert_array_equal(got, ROWS * count * ROWS.sum(0))
        assert copies(runner) == [len(cases) * ROWS[:, 0].sum()] * COUNT


def test_a_timeout_at_any_moment_leaves_all_replicas_alike(schedule, workers):
    with running(workers) as runner:
        outcomes, before = set(), 0.0
        for device in roles(schedule):
            commit = schedule.programs[device].steps.index(Commit())
            for at in (0, moments(schedule, device)[-1], commit - 1, commit + 1):
                held = threading.Event()
                stalled = with_hook(schedule, device, at, held.wait)
                runner.loader.prepare(stalled)
                runner.worker_group.timeout = 0.03
                with pytest.raises(df.errors.DeadlineExceededError):
                    runner.run(stalled, [ROWS])
                runner.worker_group.timeout = None
                held.set()
                (now,) = set(copies(runner))
                outcomes.add(now - before)
                before = now
        assert outcomes == {0, ROWS[:, 0].sum()}


def test_ctrl_c_between_any_two_of_the_drivers_messages(schedule, workers):
    with running(workers) as runner:
        runner.run(schedule, [ROWS])
        transport, left = runner._transport, [0]

        def interrupting(call):
            def wrapped(*arguments):
                result = call(*arguments)
                left[0] -= 1
                if left[0] == 0:
                    raise KeyboardInterrupt
                return result

            return wrapped

        transport.post, transport.receive = map(interrupting, (transport.post, transport.receive))
        for left[0] in range(1, len(schedule.start_tree.below(DRIVER)) + 2):
            with pytest.raises(KeyboardInterrupt):
                runner.run(schedule, [ROWS])
            (value,) = set(copies(runner))
            (got,) = runner.run(schedule, [ROWS])
            assert got[1, 0] == ROWS[1, 0] * value


@pytest.fixture
def narrow_trees(monkeypatch):
    monkeypatch.setattr("placement.schedule.trees.sending_seconds", lambda *_: 1e-2)


@pytest.mark.usefixtures("narrow_trees", "workers")
@pytest.mark.parametrize("rows", [56, 59])
def test_a_branchs_rows_travel_as_one_where_their_slots_abut(rows, local_session):
    fetches, x = step()
    session = local_session(devices=[NUMPY] * 7, strategy=df.distribute.MirroredStrategy())
    first, second = np.random.default_rng(0).integers(0, 5, (2, rows, 4))
    session.run(fetches, {x: first})
    np.testing.assert_array_equal(session.run(fetches, {x: second})[0], second * first.sum(0))
    loaded = session._runner._last
    assert len(loaded.joined_feeds) < len(loaded.feeds) == 7
    assert rows % 7 or {len(payload) for payload in loaded.orders().values()} == {1}


@pytest.mark.usefixtures("narrow_trees", "workers")
def test_batches_of_new_sizes_are_passed_on(local_session):
    fetches, x = step()
    session = local_session(devices=[NUMPY] * 7, strategy=df.distribute.MirroredStrategy())
    total = np.zeros(4)
    for rows in (14, 21, 30, 17, 30):
        batch = np.random.default_rng(rows).integers(0, 5, (rows, 4))
        np.testing.assert_array_equal(session.run(fetches, {x: batch})[0], batch * total)
        total += batch.sum(0)
    assert session._runner._last.tree and session._runner._last.sizes


@pytest.mark.usefixtures("narrow_trees")
@pytest.mark.parametrize("word", ["start", "vote", "decision", "report"])
def test_an_inner_node_that_dies_as_it_passes_a_word_on_costs_no_step(word, local_session):
    fetches, x = step()
    session = local_session(devices=[NUMPY] * 7, strategy=df.distribute.MirroredStrategy())
    session.run(fetches, {x: ROWS})
    group, schedule = session._runner.worker_group, session._runner._last.schedule
    inner = roles(schedule)[1 if word in ("vote", "decision") else 2]
    victim = group.handles[inner]._call.__self__._worker_sessions[group.session]
    signals = [e.index for e in schedule.edges if e.source == inner and e.type is None]
    fatal = {"start": (START, 0), "report": (ALL_DONE, 0)}
    fatal |= {"vote": (EDGE, signals and signals[0]), "decision": (EDGE, signals and signals[-1])}
    post, has_died = victim.transport.post, threading.Event()

    def post_until_death(destination, kind, run, subject, payload):
        is_last = kind == fatal[word][0] and (kind != EDGE or subject == fatal[word][1])
        if not has_died.is_set() and not (is_last and word == "report"):
            post(destination, kind, run, subject, payload)
        if is_last:
            has_died.set()
            victim.transport.interrupt()

    victim.transport.post = post_until_death
    with pytest.warns(UserWarning, match="has died.*No step was lost"):
        got = session.run(fetches, {x: ROWS})[0]
    np.testing.assert_array_equal(got, ROWS * ROWS.sum(0))
    np.testing.assert_array_equal(session.run(fetches, {x: ROWS})[0], 2 * ROWS * ROWS.sum(0))
