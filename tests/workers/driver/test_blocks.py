"""Loops and branches that the workers run by themselves: round trips, plans, bytes and copies."""

import json
import os
import signal
import threading

import numpy as np
import pytest

import dataflow as df
from placement.schedule.program import Launch, Recv, Repeat, regions_of_steps
from placement.topology import DRIVER
from tests.dataflow.onnx.small import model_of
from tests.dataflow.oracle import Oracle

NUMPY = df.LogicalDevice("CPU", driver="numpy")
RNG = np.random.default_rng(0)
STRATEGIES = {
    "placed": lambda: None,
    "mirrored": df.distribute.MirroredStrategy,
    "sharded": lambda: df.distribute.MirroredStrategy(microbatches=2, shard_optimizer=True),
    "pipelined": df.distribute.PipelineStrategy,
    "servers": df.distribute.ParameterServerStrategy,
    "auto": df.distribute.AutoStrategy,
}


def real(*shape):
    return (RNG.normal(size=shape) / 2).astype(np.float32)


class Watched:
    """A Session whose every run is checked against the driver's own evaluation of the graph."""

    def __init__(self, session, monkeypatch):
        self.session, self.oracle, self.schedules = session, Oracle(), []
        execute = session._runner.execute

        def noted(loaded, *arguments):
            self.schedules.append(loaded.schedule)
            return execute(loaded, *arguments)

        monkeypatch.setattr(session._runner, "execute", noted)

    def run(self, fetches, feeds=None):
        """Gives the number of runs that the workers made."""
        before = len(self.schedules)
        ours, theirs = self.session.run(fetches, feeds), self.oracle.run(fetches, feeds)
        for a, b in zip(ours, theirs, strict=True):
            if b is not None:
                np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5)
        return len(self.schedules) - before

    @property
    def plans(self):
        return len(self.session._device_set.plans._entries)

    def bytes_through_driver(self):
        edges = self.schedules[-1].edges
        return sum(x.nbytes for x in edges if DRIVER in (x.source, *x.destinations))

    def in_loops(self, kind):
        return [
            step
            for program in self.schedules[-1].programs
            for step, region in zip(program.steps, regions_of_steps(program.steps), strict=True)
            if isinstance(step, kind) and any(block.arm is None for block in region)
        ]

    def largest_copy_in_loops(self):
        launches = self.in_loops(Launch)
        fresh = [
            y for x in launches for y in x.outputs if y.buffer not in [z.buffer for z in x.inputs]
        ]
        return max(value.type.size for value in fresh)


@pytest.fixture
def watched(local_session, monkeypatch):
    def open_session(devices=1, device=NUMPY, **options):
        return Watched(local_session(devices=[device] * devices, **options), monkeypatch)

    return open_session


def trained(y):
    loss = df.reduce_mean((y - 0.5) ** 2)
    return [loss, df.train.MomentumOptimizer(0.1, 0.9).minimize(loss)]


def counted(x, count):
    w = df.Variable(real(4, 4))
    return df.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, df.tanh(y @ w) + x), [0, x])[
        1
    ]


def ended_by_data(x, count):
    w, end = df.Variable(real(4, 4)), df.cast(count, df.float32)

    def body(time, y):
        return time + df.minimum(df.reduce_sum(y * y), 0) + 1, df.tanh(y @ w) + x

    return df.while_loop(lambda time, _: time < end, body, [0.0, x])[1]


def branching(x, count):
    w = df.Variable(real(4, 4))

    def body(i, y):
        y = df.cond(df.equal(i % 3, 0), lambda: df.tanh(y @ w), lambda: y / 2 + x)
        return i + 1, df.cond(df.reduce_sum(y) > 1e3, lambda: y * 0, lambda: y)

    return df.while_loop(lambda i, _: i < count, body, [0, x])[1]


def nested(x, count):
    w = df.Variable(real(4, 4))

    def body(i, y):
        inner = df.while_loop(lambda j, _: j < i % 3, lambda j, z: (j + 1, df.sin(z @ w)), [0, y])
        return i + 1, inner[1] / 2 + x

    return df.while_loop(lambda i, _: i < count, body, [0, x])[1]


def with_tensor_array(x, count):
    w = df.Variable(real(4, 4))
    rows = df.TensorArray(df.float32, count + 1).write(0, x)

    def body(i, rows):
        return i + 1, rows.write(i + 1, df.tanh(rows.read(i) @ w) + rows.read(i // 2) / 2)

    return df.while_loop(lambda i, _: i < count, body, [0, rows])[1].read(count)


@pytest.mark.parametrize("build", [counted, ended_by_data, branching, nested, with_tensor_array])
@pytest.mark.parametrize("strategy", ["placed", "mirrored", "servers"])
def test_a_loop_and_its_gradient_are_one_run_of_one_plan(watched, build, strategy):
    x, count = df.placeholder(df.float32, [None, 4]), df.placeholder(df.int32, [])
    fetches, session = trained(build(x, count)), watched(2, strategy=STRATEGIES[strategy]())
    for trips in (7, 0, 1, 40, 5):
        assert session.run(fetches, {x: real(5, 4), count: trips}) == 1
        assert session.bytes_through_driver() <= 2 * 5 * 4 * 4 + 16
    assert session.plans == 1


def lstm(length=None):
    x = df.placeholder(df.float32, [None, length, 3])
    outputs, _ = df.nn.dynamic_rnn(df.nn.rnn_cell.LSTMCell(4), x, dtype=df.float32)
    return x, trained(df.layers.GRU(2, go_backwards=True)(outputs))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_recurrent_layers_train_in_one_run_under_every_strategy(watched, strategy):
    (x, fetches), session = lstm(), watched(3, strategy=STRATEGIES[strategy]())
    assert [session.run(fetches, {x: real(5, 6, 3)}) for _ in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("strategy", ["placed", "mirrored", "servers"])
def test_new_lengths_and_batches_need_no_new_plan_and_no_spare_rows(watched, monkeypatch, strategy):
    monkeypatch.setenv("DATAFLOW_DISABLE", "persistent_loops")
    (x, fetches), session = lstm(), watched(2, strategy=STRATEGIES[strategy]())
    for batch, length in [(6, 7), (8, 9)]:
        session.run(fetches, {x: real(batch, length, 3)})
    plans, shapes = session.plans, [(7, 8), (8, 5), (6, 12), (9, 9)]
    assert [session.run(fetches, {x: real(*shape, 3)}) for shape in shapes] == [1] * 4
    assert session.plans == plans
    programs = session.session.plan(fetches, {x: real(6, 11, 3)})._schedule.programs
    loops = [step for program in programs for step in program.steps if isinstance(step, Repeat)]
    assert (
        {step.trips for step in loops} == {y.type.shape[0] for x in loops for y in x.blank} == {11}
    )


def test_a_fed_state_and_a_fixed_one_share_their_batch_with_the_sequence(watched):
    x, state = df.placeholder(df.float32, [None, None, 2]), df.placeholder(df.float32, [None, 2])
    w = df.Variable(real(2, 2))
    ys = [
        df.scan(lambda h, row: df.tanh(h @ w + row), x, y) for y in (state, df.ones([1, 2]) + x[0])
    ]
    fetches, session = trained(ys[0] + ys[1]), watched()
    for length, batch in [(3, 3), (4, 4), (6, 2), (2, 5), (1, 1), (7, 3), (8, 6)]:
        assert session.run(fetches, {x: real(length, batch, 2), state: real(batch, 2)}) == 1


@pytest.mark.parametrize("device", [NUMPY, "CPU"], ids=["numpy", "opencl"])
def test_stacks_are_filled_in_place(watched, monkeypatch, device):
    monkeypatch.setenv("DATAFLOW_DISABLE", "persistent_loops")
    (x, fetches), session = lstm(), watched(device=device)
    assert [session.run(fetches, {x: real(2, 100, 3)}) for _ in range(2)] == [1, 1]
    # The largest is the gates. The weights' gradient has 112 elements, and a stack at least 200.
    assert session.largest_copy_in_loops() <= 2 * 16


def test_without_coalescing_each_iteration_copies_its_stacks(watched, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "persistent_loops,coalescing")
    (x, fetches), session = lstm(), watched()
    session.run(fetches, {x: real(2, 100, 3)})
    assert session.largest_copy_in_loops() >= 800


@pytest.mark.parametrize("switch", ["", "loop_sums"])
def test_replicas_exchange_nothing_until_their_loops_end(watched, monkeypatch, switch):
    monkeypatch.setenv("DATAFLOW_DISABLE", f"persistent_loops,{switch}")
    (x, fetches), session = lstm(), watched(2, strategy=df.distribute.MirroredStrategy())
    session.run(fetches, {x: real(5, 6, 3)})
    assert len(session.in_loops(Launch)) > 20
    assert bool(session.in_loops(Recv)) == bool(switch)


def test_values_that_change_places_and_an_array_written_in_one_arm(watched):
    count = df.placeholder(df.int32, [])

    def body(i, a, b, c, rows):
        rows = df.cond(a[0] > b[0], lambda: rows.write(i, a), lambda: rows)
        return i + 1, b, c, a + 1, rows

    firsts = [0, *map(df.Variable, real(3, 2)), df.TensorArray(df.float32, 50)]
    *values, rows = df.while_loop(lambda i, *_: i < count, body, firsts)
    session = watched()
    assert [session.run([*values, rows.stack()], {count: n}) for n in (0, 1, 2, 50)] == [1] * 4
    assert session.largest_copy_in_loops() == 2


def test_a_stack_that_overflows_costs_one_more_run_once(watched):
    x, count = df.placeholder(df.float32, [None, 4]), df.placeholder(df.int32, [])
    fetches = trained(ended_by_data(x, count))
    session = watched(device=df.LogicalDevice("CPU", driver="numpy", memory_limit=1 << 18))
    runs = [session.run(fetches, {x: real(5, 4), count: n}) for n in (16, 17, 60, 3, 200, 300)]
    assert runs == [1, 2, 1, 1, 2, 1]


def test_an_array_that_data_sizes_is_filled_in_one_run(watched):
    end, w = df.placeholder(df.float32, []), df.Variable(real(256))

    def body(i, y, rows):
        return i + 1, y + 1, rows.write(i, w * y)

    firsts = [0, df.reduce_sum(w) * 0, df.TensorArray(df.float32, 0, dynamic_size=True)]
    rows = df.while_loop(lambda i, y, _: y < end, body, firsts)[2]
    fetches, session = [rows.stack(), rows.concat()], watched()
    runs = [session.run(fetches, {end: n}) for n in (3, 0, 256, 300, 500)]
    assert runs == [1, 1, 1, 2, 1]


def test_saved_values_that_fit_on_no_device_go_through_the_driver(watched):
    x, count = df.placeholder(df.float32, [None, 4]), df.placeholder(df.int32, [])
    fetches = trained(counted(x, count))
    session = watched(device=df.LogicalDevice("CPU", driver="numpy", memory_limit=40_000))
    feeds = [{x: real(20, 4), count: n} for n in (3, 130, 130, 4)]
    assert session.session.plan(fetches, feeds[1]).predicted_seconds > 0
    assert [session.run(fetches, x) > 1 for x in feeds] == [False, True, True, False]


def test_iterations_share_a_round_trip_only_if_they_fit_together(watched):
    count, w = df.placeholder(df.int32, []), df.Variable(real(1000))
    _, x = df.while_loop(lambda i, _: i < count, lambda i, x: (i + 1, df.sin(x + w)), (0, w * 2))
    fetches, trips = df.gradients(x * x, w), {}
    for limit in (200_000, 32_000):
        session = watched(device=df.LogicalDevice("CPU", driver="numpy", memory_limit=limit))
        trips[limit] = session.run(fetches, {count: 64})
    assert 2 * 64 // 8 <= trips[200_000] < 32 < 64 < trips[32_000]


def test_a_python_function_that_lacks_memory_is_not_taken_for_the_loop_before_it(local_session):
    calls, count = [], df.placeholder(df.int32, [])

    def fails(x):
        calls.append(x)
        raise df.errors.ResourceExhaustedError("No room.")

    _, x = df.while_loop(lambda i, _: i < count, lambda i, x: (i + 1, df.sin(x)), (0, 1.0))
    with pytest.raises(df.errors.ResourceExhaustedError, match="No room"):
        local_session(devices=[NUMPY]).run(df.py_func(fails, [x], df.float32), {count: 50})
    assert len(calls) == 1


def test_an_update_in_one_arm_is_in_place_and_costs_the_other_nothing(watched):
    x, w = df.placeholder(df.float32, [None, 64]), df.Variable(real(64, 64))
    step, total = df.Variable(0), df.Variable(np.zeros((64, 64), np.float32))
    summed = total.assign_add(df.gradients(df.reduce_sum(df.tanh(x @ w)), w)[0])

    def apply():
        with df.control_dependencies([w.assign_sub(summed / 100)]):
            return df.constant(True)

    fetches, session = [df.cond(step.assign_add(1) % 2 > 0, apply, lambda: False)], watched()
    assert [session.run([*fetches, df.reduce_sum(w)], {x: real(2, 64)}) for _ in range(4)] == [
        1
    ] * 4
    (program,) = session.schedules[-1].programs
    writers = [
        region
        for step, region in zip(program.steps, regions_of_steps(program.steps), strict=True)
        if isinstance(step, Launch)
        and program.buffers[step.outputs[0].buffer].variable == w.op.name
    ]
    assert list(map(len, writers)) == [1]
    assert program.nbytes < 3.2 * 64 * 64 * 4


def test_a_branch_and_its_gradient_run_only_the_arm_that_is_taken(watched):
    x, w = df.placeholder(df.float32, [None, 3]), df.Variable(real(3, 3))
    singular = df.Variable(np.zeros((3, 3), np.float32))
    arms = lambda: df.tanh(x @ w) @ w, lambda: x @ df.linalg.inv(singular)
    fetches, session = trained(df.cond(df.reduce_sum(x * w[0] * w[0]) > 0, *arms)), watched()
    assert [session.run(fetches, {x: abs(real(4, 3))}) for _ in range(2)] == [1, 1]
    with pytest.raises(df.errors.InvalidArgumentError, match=r"test_blocks.py:\d+"):
        session.run(fetches, {x: -abs(real(4, 3))})


def test_invariants_leave_a_loop_but_a_users_kernel_stays_in_its_arm(local_session):
    source = "kernel void f(global const float *x, global float *y) { y[0] = x[(long)x[0]]; }"
    lookup, x = df.custom_kernel(source, lambda x: [1]), df.placeholder(df.float32, [2])

    def body(y):
        return y + df.exp(x[1:]) + df.cond(y[0] > x[0], lambda: lookup(x), lambda: y * 0)

    y = df.while_loop(lambda y: y[0] < 2.5, body, [df.zeros([1]) * x[:1]])
    session = local_session(devices=1)
    # The kernel would read far outside its operand.
    assert session.run(y, {x: [1e15, 0]}) == [3]
    (program,) = session.plan(y, {x: [0, 0]})._schedule.programs
    depths = {
        instruction.primitive.kind: len(region)
        for step, region in zip(program.steps, regions_of_steps(program.steps), strict=True)
        for instruction in (step.kernel.body if isinstance(step, Launch) else ())
    }
    assert (depths["exp"], depths["custom_kernel"]) == (0, 3)


def test_lookups_and_a_sparsely_written_array_in_a_loop(watched):
    ids, table = df.placeholder(df.int32, [None, 3]), df.Variable(real(9, 2))
    rows = df.TensorArray(df.float32, 100_000).write(99_999, table[0]).write(2, table[1])

    def cell(state, row):
        return df.tanh(state + df.gather(table, row) + rows.read(row[0]) + rows.read(99_999))

    fetches, session = trained(df.scan(cell, ids, df.zeros([3, 2]))), watched()
    assert [session.run(fetches, {ids: RNG.integers(9, size=(n, 3))}) for n in (4, 6, 9)] == [1] * 3


def test_a_test_that_assigns_runs_once_more_than_the_body(watched):
    v, most = df.Variable(0.0), df.placeholder(df.int32, [])
    y = df.while_loop(
        lambda _: v.assign_add(1) % 5 > 0, lambda y: y + 1, [0], maximum_iterations=most
    )
    session = watched()
    assert [session.run([y, v], {most: n}) for n in (9, 2, 0, 9, 9)] == [1] * 5


def test_onnx_loops_and_branches_are_one_run(watched):
    text = """m (float[2] x, int64 n) => (float[2] y) {
        yes = Constant <value = bool {1}> ()
        y = Loop(n, yes, x) <body = b (int64 i, bool c, float[2] h) => (bool more, float[2] g) {
            s = ReduceSum <keepdims = 0> (h)
            large = Greater(s, bound)
            g = If(large) <
                then_branch = t () => (float[2] p) { p = Tanh(h) },
                else_branch = e () => (float[2] q) { q = Add(h, w) }>
            more = Less(s, stop) }> }"""
    numbers = {"bound": np.array(3, np.float32), "stop": np.array(50, np.float32)}
    model, session = df.onnx.load(model_of(text, w=(2,), **numbers)), watched()
    fetches, (x, n) = trained(model.outputs["y"]), model.inputs.values()
    assert [session.run(fetches, {x: real(2), n: count}) for count in (9, 0, 30)] == [1] * 3
    assert session.plans == 1


def test_an_onnx_lstm_is_one_run_at_any_length(watched):
    text = """m (float[T, 2, 3] x, int32[2] lengths) => (float[T, 2, 2, 4] y) {
        y = LSTM <hidden_size = 4, direction = "bidirectional"> (x, w, r, "", lengths) }"""
    model, session = df.onnx.load(model_of(text, w=(2, 16, 3), r=(2, 16, 4))), watched()
    fetches, (x, lengths) = trained(model.outputs["y"]), model.inputs.values()
    runs = [session.run(fetches, {x: real(n, 2, 3), lengths: [n, 2]}) for n in (5, 7, 4, 9)]
    assert (runs, session.plans) == ([1] * 4, 2)


def test_a_plan_counts_every_iteration_and_is_timed(watched, monkeypatch, tmp_path):
    monkeypatch.setenv("DATAFLOW_DISABLE", "persistent_loops")
    x, w = df.placeholder(df.float32, [None, 2, 4]), df.Variable(real(4, 4))
    inner = []

    def cell(state, row):
        with df.device("CPU:0"):
            inner.append(state @ w)
        with df.device("CPU:1"):
            return df.tanh(inner[0] + row)

    fetches, session = trained(df.foldl(cell, x, df.zeros([2, 4]))), watched(2, logdir=tmp_path)
    assert [session.run(fetches, {x: real(40, 2, 4)}) for _ in range(3)] == [1] * 3
    short, long = (session.session.plan(fetches, {x: real(n, 2, 4)}) for n in (40, 400))
    assert sum(each.op == inner[0].op.name for each in short.transfers) == 40
    assert 5 < long.predicted_seconds / short.predicted_seconds < 10.1
    assert "pinned" in short.explain(inner[0])
    steps = [step for x in json.loads(short.to_json())["programs"] for step in x["steps"]]
    assert "control" in {step["kind"] for step in steps}
    assert inner[0].op.name in short._repr_html_()
    runner, schedule = session.session._runner, session.schedules[-1]
    runner.run(schedule, [real(40, 2, 4)], timed=True)
    for program in schedule.programs:
        times = runner.times()[program.device]
        assert len(times) == len(program.steps)
        assert (np.diff(times.ravel()) >= 0).all()
    assert sum(isinstance(x, Repeat) for x in schedule.programs[0].steps) == 2


def test_an_endless_loop_leaves_room_for_another_session(local_session):
    v, errors = df.Variable(0.0), []
    endless = df.while_loop(lambda x: x >= 0, lambda x: x + v, [v])
    busy, other = local_session(devices=[NUMPY]), local_session(devices=[NUMPY])

    def run():
        with pytest.raises(df.errors.DataflowError) as caught:
            busy.run(endless)
        errors.append(caught.value)

    (thread := threading.Thread(target=run)).start()
    while not busy._runner.runs:
        thread.join(0.01)
    assert other.run(v + 1) == 1
    busy.close()
    thread.join()
    assert len(errors) == 1


def across_devices(kind):
    """A loop that data ends, whose body and whose branch each span two devices."""
    x, w = df.placeholder(df.float32, [None, 4]), df.Variable(real(4, 4))

    def on(device, function, *arguments):
        with df.device(f"{kind}:{device}"):
            return function(*arguments)

    def body(time, y):
        y = on(1, df.tanh, on(0, df.matmul, y, w) + x)
        arms = lambda: on(0, df.sin, y), lambda: on(1, df.cos, on(0, df.negative, y))
        return time + df.minimum(df.reduce_sum(y * y), 0) + 1, df.cond(time % 3 < 1, *arms)

    return x, trained(df.while_loop(lambda time, _: time < 7, body, [0.0, x])[1])


@pytest.mark.parametrize("transport", ["auto", "ray"])
def test_a_body_spans_processes(monkeypatch, transport):
    x, fetches = across_devices("CPU")
    with df.Session(devices=[NUMPY] * 2, transport=transport) as opened:
        session = Watched(opened, monkeypatch)
        assert [session.run(fetches, {x: real(rows, 4)}) for rows in (3, 3, 5, 4)] == [1] * 4
        assert session.in_loops(Recv)


def test_a_body_spans_gpus(local_session, simulated_gpus, monkeypatch):
    simulated_gpus(2)
    x, fetches = across_devices("GPU")
    session = Watched(local_session(devices=["GPU:0", "GPU:1"]), monkeypatch)
    assert [session.run(fetches, {x: real(3, 4)}) for _ in range(3)] == [1] * 3


def test_a_death_within_a_loop_loses_no_step_and_repeats_no_scatter():
    x, count = df.placeholder(df.float32, [None, 1]), df.placeholder(df.int32, [])
    table, total = df.Variable(np.zeros(3, np.float32)), df.Variable(0.0)
    new = df.scatter_add(table, [1], [1.0])
    _, y = df.while_loop(
        lambda i, _: i < count, lambda i, y: (i + 1, y + df.reduce_mean(y * 0) + new[1]), [0, x]
    )
    step, feeds = total.assign_add(df.reduce_mean(y)), {x: np.zeros((4, 1))}
    with df.Session(devices=[NUMPY] * 2, strategy=df.distribute.MirroredStrategy()) as session:
        assert session.run(step, {**feeds, count: 2}) == 2
        victim = session.devices[1].pid
        os.kill(victim, signal.SIGSTOP)
        # The other worker has then changed its table, and waits in the first iteration.
        threading.Timer(0.5, os.kill, (victim, signal.SIGKILL)).start()
        with pytest.warns(UserWarning, match="No step was lost"):
            assert session.run(step, {**feeds, count: 3}) == 8
        assert session.run(table).tolist() == [0, 2, 0]
