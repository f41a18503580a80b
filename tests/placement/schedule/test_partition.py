"""The structure of programs: edges, buffers, in-place updates, and what the verifier catches."""

from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from placement.schedule.program import Commit, Launch, Recv, Role, Send
from placement.schedule.verify import BadScheduleError, verify
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import between_devices, schedule_of


def test_a_tensor_crosses_to_a_device_once():
    x = df.placeholder(df.float32, [3, 3])
    with df.device("CPU:0"):
        a = df.exp(x, name="a")
    with df.device("CPU:1"):
        b = a @ a + df.reduce_sum(df.reshape(a, [9])) * x
    with df.device("CPU:2"):
        c = -a
    (edge,) = between_devices(schedule_of([b, c], {x: np.eye(3)}, 3))
    assert (edge.op, edge.source, edge.destinations, edge.nbytes) == ("a", 0, (1, 2), 36)


def test_a_chain_of_products_reuses_its_buffers(monkeypatch):
    y = x = df.placeholder(df.float32, [8, 8])
    for _ in range(20):
        y = y @ x

    def buffers():
        return len(schedule_of(y, {x: np.eye(8)}, 1).programs[0].buffers)

    assert buffers() <= 5
    monkeypatch.setenv("DATAFLOW_DISABLE", "buffer_reuse")
    assert buffers() > 20


def test_adam_updates_a_variable_and_its_moments_in_place_with_one_kernel():
    x, w = (
        df.placeholder(df.float32, [None, 64]),
        df.Variable(np.eye(64, dtype=np.float32), name="w"),
    )
    step = df.train.AdamOptimizer().minimize(df.reduce_sum(df.tanh(x @ w)))
    for program in schedule_of(step, {x: np.ones((4, 64))}, replicated=True).programs:
        late = program.steps[program.steps.index(Commit()) + 1 :]
        written = [{program.buffers[v.buffer].variable for v in s.outputs} for s in late]
        assert {"w", "w/Adam", "w/Adam_1"} in written
        assert all(
            each.primitive.kind != "copy" or len(s.kernel.body) > 1
            for s in late
            for each in s.kernel.body
            if each.type.size > 1
        )


@pytest.fixture
def round_trip():
    x = df.placeholder(df.float32, [2])
    with df.device("CPU:0"):
        there, v = df.exp(x), df.Variable([0.0, 0.0])
    with df.device("CPU:1"):
        back = df.exp(there)
    with df.device("CPU:0"):
        return schedule_of(v.assign_add(back), {x: [1, 2]})


def edited(schedule, device, edit):
    programs = list(schedule.programs)
    programs[device] = replace(programs[device], steps=tuple(edit(list(programs[device].steps))))
    return replace(schedule, programs=tuple(programs))


@pytest.mark.parametrize(
    ("device", "edit", "message"),
    [
        (1, lambda steps: [s for s in steps if not isinstance(s, Send)], "lacks the Send"),
        (1, lambda steps: [s for s in steps if not isinstance(s, Recv)], "lacks the Recv"),
        (1, lambda steps: [steps[0], *steps], "too many of the Recv"),
        (1, lambda steps: [replace(steps[0], value=None), *steps[1:]], "carries float32"),
        (0, lambda steps: sorted(steps, key=lambda s: not isinstance(s, Recv)), "deadlock"),
        (1, lambda steps: [s for s in steps if not isinstance(s, Launch)], "nothing has filled"),
        (0, lambda steps: [s for s in steps if s != Commit()], "a variable before the commit"),
        (0, lambda steps: [Commit(), *steps], "comes after the commit"),
    ],
)
def test_the_verifier_catches_a_broken_program(device, edit, message, round_trip):
    with pytest.raises(BadScheduleError, match=message):
        verify(edited(round_trip, device, edit))


def test_only_values_that_travel_get_edge_buffers(round_trip, monkeypatch):
    carrying = {edge.index for edge in round_trip.edges if edge.type}
    buffers = [buffer for program in round_trip.programs for buffer in program.buffers]
    assert {buffer.edge for buffer in buffers if buffer.role is Role.EDGE} == carrying


@pytest.mark.parametrize("count", [1, 2])
def test_where_memory_is_short_gradients_exist_one_at_a_time(count, local_session):
    h = x = df.placeholder(df.float32, [4, 128])
    for layer in range(8):
        h = df.tanh(h @ df.Variable(df.random_normal([128, 128], stddev=0.1, seed=layer)))
    loss = df.reduce_mean(df.square(h - 1))
    fetches = [loss, df.train.MomentumOptimizer(0.1, 0.9).minimize(loss)]
    # Room for the weights, their momentum, and less than two layers' gradients on each device.
    limit = int((16 / count + 1.9) * 128 * 128 * 4)
    device = df.LogicalDevice("CPU", driver="numpy", memory_limit=limit)
    feeds = {x: np.ones((4, 128))}
    limited, free = (
        [s.run(fetches, feeds)[0] for _ in range(4)]
        for s in (local_session(devices=[device] * count), Oracle())
    )
    assert limited == pytest.approx(free, rel=1e-5)
