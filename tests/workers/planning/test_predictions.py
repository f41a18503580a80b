"""What `Session.plan` predicts from: a rehearsal of the kernels, and then real steps."""

from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from dataflow.core.shapes import TensorType
from dataflow.primitives.convolution import Conv
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.window import Window
from dataflow.support import progress
from placement.schedule.program import Launch, Value
from placement.topology import EVICTING_BYTES, Rates
from placement.work import Work
from tests.placement.models import Deep
from tests.system.random_graphs import RandomGraph
from workers import config
from workers.backends.numpy import NumpyBackend
from workers.driver import sampling
from workers.driver.hosting import OnThreads
from workers.driver.runner import Runner
from workers.planning import predictions
from workers.planning.planner import Sample
from workers.planning.topology import nominal
from workers.runtime import rehearsal

NUMPY = df.LogicalDevice("CPU", driver="numpy", cores=1)
STRATEGIES = None, df.distribute.MirroredStrategy(), df.distribute.PipelineStrategy()


@pytest.fixture
def rehearsals(monkeypatch):
    """Threads count as calibrated, and a rehearsed kernel takes a second. Gives each's count."""
    counts = []

    def seconds(launches, finish):
        counts.append(len(launches))
        return [1.0] * len(real(launches, finish))

    real = rehearsal._seconds
    monkeypatch.setattr(rehearsal, "_seconds", seconds)
    monkeypatch.setattr(rehearsal, "_MOST_ROUNDS", 1)
    monkeypatch.setattr("placement.cost.timings._SHORTEST_PROGRAM", 0)
    monkeypatch.setattr(OnThreads, "is_measured", True)
    monkeypatch.setattr(
        config, "calibrated", lambda x, *_, **__: replace(nominal(x), basis="calibrated")
    )
    return counts


def launches(plan, device=0):
    return [x for x in plan._schedule.programs[device].steps if isinstance(x, Launch)]


@pytest.mark.parametrize(("kind", "is_small"), [("CPU", False), ("CPU", True), ("GPU", False)])
def test_each_distinct_kernel_is_timed_and_nothing_changes(
    local_session, simulated_gpus, rehearsals, monkeypatch, kind, is_small
):
    simulated_gpus(1)
    if not is_small:
        monkeypatch.setattr("placement.cost.timings._WHOLE_SECONDS", 0)
    model, session = Deep(16, 3), local_session(devices=[df.LogicalDevice(kind)])
    other = local_session(devices=[NUMPY])
    for each in (session, other):
        each.run(model.step, model.feeds())
    assert not rehearsals
    plan = session.plan(model.step, model.feeds())
    distinct = len({x.kernel for x in launches(plan)})
    assert distinct < len(launches(plan)) == round(plan.predicted_seconds)
    assert rehearsals == [len(launches(plan)) if is_small else distinct]
    assert session.plan(model.step, model.feeds()) is plan
    ours, theirs = (x.run(model.step, model.feeds())[0] for x in (session, other))
    assert ours == pytest.approx(theirs, 1e-5)


def test_a_divided_update_is_rehearsed_as_a_replica_launches_it(
    local_session, rehearsals, monkeypatch
):
    """Its log says that all is done after one launch, so each round must begin it afresh."""
    monkeypatch.setattr("workers.devices.cores.usable", lambda: (0, 1))
    counted = []

    def afresh(counts, launch):
        counted.append(counts.copy())
        real(counts, lambda: counted.append(counts.copy()))
        launch()

    real = rehearsal._afresh
    monkeypatch.setattr(rehearsal, "_afresh", afresh)
    model, session = Deep(256, 1), local_session(devices=2, strategy=STRATEGIES[1])
    plan = session.plan(model.step, model.feeds())
    divided = [x.kernel for x in launches(plan) if x.division]
    assert divided and {plan._topology.timings[0, x] for x in divided} == {2.0}
    assert {tuple(x > 0) for x in counted} == {(True, False), (False, False)}


def test_a_product_that_skips_zeros_is_rehearsed_with_some(local_session, rehearsals, monkeypatch):
    monkeypatch.setattr("workers.devices.cores.usable", lambda: (0, 1))
    x, filled = df.placeholder(df.float32, [64, 256]), {}
    with df.device("CPU:0"):
        hidden = df.nn.relu(df.matmul(x, df.Variable(df.ones([256, 128]))))
    with df.device("CPU:1"):
        y = df.matmul(hidden, df.Variable(df.ones([128, 512])))

    def fill(backend, block, value, **kinds):
        real(backend, block, value, **kinds)
        backend.read(block, found := np.empty(value.type.shape, np.float32))
        filled[found.shape] = round(np.mean(found == 0), 1)

    real = rehearsal._fill
    monkeypatch.setattr(rehearsal, "_fill", fill)
    local_session(devices=2).plan(y, {x: np.ones((64, 256), np.float32)})
    assert filled == {(64, 256): 0, (256, 128): 0, (64, 128): 0.5, (128, 512): 0}


def test_a_run_pays_for_what_its_tensors_push_out_of_the_caches(local_session):
    session = local_session(devices=[NUMPY], deterministic=True)
    refills = []
    for nbytes in (EVICTING_BYTES // 4, 2 * EVICTING_BYTES):
        state = df.Variable(df.zeros([nbytes // 4]))
        plan = session.plan(state.assign(state + 1.0).op)
        costly = replace(plan._topology, driver=replace(plan._topology.driver, refill_seconds=1.0))
        refills.append(replace(plan, _topology=costly).predicted_seconds - plan.predicted_seconds)
    assert refills == pytest.approx([0.25, 1.0], abs=0.01)


def test_bytes_cost_more_as_a_program_outgrows_the_caches(local_session):
    session = local_session(devices=[NUMPY], deterministic=True)
    slowdowns = []
    for nbytes in (EVICTING_BYTES // 4, 2 * EVICTING_BYTES):
        state = df.Variable(df.zeros([nbytes // 4]))
        plan = session.plan(state.assign(state + 1.0).op)
        (device,) = plan._topology.devices
        device = replace(device, rates=replace(device.rates, uncached_speed=0.2))
        slow = replace(plan, _topology=replace(plan._topology, devices=(device,)))
        slowdowns.append(slow._simulation.busy_seconds(0) / plan._simulation.busy_seconds(0))
    assert slowdowns == pytest.approx([2, 5], rel=0.05)


def test_a_deterministic_session_times_nothing(local_session, rehearsals):
    model, session = Deep(16, 3), local_session(devices=[NUMPY], deterministic=True)
    assert session.plan(model.step, model.feeds()).predicted_seconds < 0.01
    assert not rehearsals and not session._device_set.sampler.listeners


@pytest.mark.parametrize("is_busy", [False, True])
def test_times_are_remembered_unless_the_machine_was_busy(
    local_session, rehearsals, stored_results, monkeypatch, is_busy
):
    monkeypatch.setattr(predictions, "is_busy", lambda: is_busy)
    model = Deep(16, 3)
    first, second, other = (
        local_session(devices=[NUMPY]).plan(model.step, model.feeds(rows)) for rows in (8, 8, 9)
    )
    assert first.predicted_seconds == second.predicted_seconds > 1 < other.predicted_seconds
    assert len(rehearsals) == 2 + is_busy


def test_other_sizes_are_predicted_from_what_was_timed(local_session, rehearsals):
    model, session = Deep(16, 3), local_session(devices=[NUMPY])
    first, second = (session.plan(model.step, model.feeds(rows)) for rows in (8, 9))
    assert len(rehearsals) == 1
    assert second.predicted_seconds == pytest.approx(first.predicted_seconds, 0.1)


def test_with_no_room_to_rehearse_the_rates_serve(local_session, rehearsals):
    model = Deep(16, 3)
    needed = local_session(devices=[NUMPY]).plan(model.step, model.feeds())._schedule.peak_bytes(0)
    session = local_session(devices=[replace(NUMPY, memory_limit=needed)])
    session.run(model.step, model.feeds())
    assert session.plan(model.step, model.feeds()).predicted_seconds < 0.01
    assert session.run(model.step, model.feeds())[0] > 0


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_real_steps_correct_the_prediction(local_session, rehearsals, monkeypatch, strategy):
    def five_seconds_each(runner):
        return {d: np.tile([0.0, 5.0], (len(x), 1)) for d, x in real(runner).items()}

    real = Runner.times
    monkeypatch.setattr(Runner, "times", five_seconds_each)
    monkeypatch.setattr(sampling._Cadence, "is_due", lambda *_: True)
    monkeypatch.setattr("workers.devices.cores.usable", lambda: (0, 1))
    model = Deep(16, 3)
    session = local_session(devices=[NUMPY] * (2 if strategy else 1), strategy=strategy)
    before = session.plan(model.step, model.feeds()).predicted_seconds
    for _ in range(5):
        session.run(model.step, model.feeds())
    assert session.plan(model.step, model.feeds()).predicted_seconds == pytest.approx(
        5 * before, 0.01
    )


def test_steps_that_dropped_a_backup_worker_correct_it_too(local_session, rehearsals, monkeypatch):
    def without_a_worker(runner):
        dropped = runner._last.schedule.quorum.workers[0]
        return {
            d: np.tile([0.0, 5.0], (len(x), 1)) for d, x in real(runner).items() if d != dropped
        }

    real = Runner.times
    monkeypatch.setattr(Runner, "times", without_a_worker)
    monkeypatch.setattr(sampling._Cadence, "is_due", lambda *_: True)
    strategy = df.distribute.ParameterServerStrategy(backup_workers=1)
    model, session = Deep(16, 3), local_session(devices=[NUMPY] * 3, strategy=strategy)
    before = session.plan(model.step, model.feeds()).predicted_seconds
    for _ in range(5):
        session.run(model.step, model.feeds())
    assert session.plan(model.step, model.feeds()).predicted_seconds != before


@pytest.mark.parametrize("seed", range(5))
def test_any_graph_can_be_rehearsed(local_session, rehearsals, seed):
    session = local_session(devices=[NUMPY] * 2)
    RandomGraph(seed, [device.name for device in session.devices], 0.05).three_runs(session)
    plans = session._device_set.plans
    for entry in [x for x in plans._entries.values() if not x.size_range]:
        schedule = entry.plan._schedule
        distinct = {
            (program.device, step.kernel)
            for program in schedule.programs
            for step in program.steps
            if isinstance(step, Launch)
        }
        assert set(plans.described(entry.plan, ())._topology.timings) == distinct
    assert rehearsals


def test_rates_know_the_algorithm_the_precision_and_the_tile():
    rates = Rates(flops=100, convolution_flops=200, launch_seconds=0, bfloat16_speed=4)

    def rate(primitive, *shapes, dtype=df.float32):
        operands, work = [TensorType(dtype, shape) for shape in shapes], Work()
        work.add(primitive, result := primitive.infer(*operands), *operands)
        return primitive.flops(result, *operands) / work.seconds(rates)

    assert rate(MatMul(), (32, 8), (8, 32)) == 100
    assert rate(MatMul(), (32, 8), (8, 32), dtype=df.bfloat16) == 400
    assert rate(MatMul(), (32, 8), (8, 24)) == pytest.approx(75)
    for stride, expected in ((1, 200), (2, 100)):
        window = Window((stride, stride), "SAME")
        assert rate(Conv(window), (8, 16, 16, 16), (3, 3, 16, 16)) == pytest.approx(expected)


@pytest.mark.parametrize("is_shared", [False, True])
def test_auto_leaves_a_choice_that_real_steps_show_wrong(local_session, monkeypatch, is_shared):
    """Its kernels are as predicted, but its steps take ten times as long. Perhaps all ways' do."""
    monkeypatch.setattr("workers.devices.cores.usable", lambda: (0, 1))
    monkeypatch.setattr("workers.planning.planner._RESHARING_PAUSE_PER_SECOND_SPENT", 0)
    monkeypatch.setenv("DATAFLOW_DISABLE", "kernel_timings")
    model = Deep(64, 4)
    session = local_session(devices=[NUMPY] * 2, strategy=df.distribute.AutoStrategy())
    choices, predicted = [], []
    for now in range(0, 160, 4):
        plan = session.plan(model.step, model.feeds(2000))
        choices += [rival.name for rival in plan._decided.rivals if rival.chosen]
        predicted.append(plan.predicted_seconds)
        seconds = plan.predicted_seconds * (10 if is_shared or choices[-1] == choices[0] else 1)
        spans = {device: np.array(each) for device, each in plan._simulation.steps.items()}
        before = progress.seconds["planning"]
        if session._device_set.plans.review(Sample(plan, 0, now, now + seconds, spans)):
            assert progress.seconds["planning"] > before
    assert choices[4] != choices[0] == choices[3] and len(set(choices[-8:])) == 1
    if is_shared:
        assert len(set(choices)) > 2 and predicted[-1] < 1.06 * predicted[0]
    else:
        assert choices[-1] == choices[4]


@pytest.mark.parametrize("shape", [(), (64,), (2, 64), (1, 1, 1, 64), (64, 64)])
def test_what_may_be_a_variance_is_rehearsed_as_positive(shape):
    """A NaN would send later convolutions down their slow path."""
    backend, found = NumpyBackend(), np.empty(shape, np.float32)
    block = backend.allocate(found.nbytes)
    value = Value(0, TensorType(df.float32, shape))
    rehearsal._fill(backend, block, value, is_update=False, is_sparse=False)
    backend.read(block, found)
    assert (found.min() < 0) == (shape == (64, 64))
