"""What the tests' driver can be told to do. It runs on a host of the cluster: see `hosts.py`."""

import json
import os
import shutil
import sys
import time
import traceback
import warnings
from dataclasses import asdict

import numpy as np

import dataflow as df
from tests.dataflow.oracle import Oracle
from tests.placement.strategies.models import assert_same_state, dense
from tests.placement.strategies.servers.slow import slow_down
from tests.placement.strategies.servers.test_asynchronous import Ledger
from tests.workers.driver.test_recovery import plant
from tests.workers.training import Training
from workers.session import LocalSession

WIDTH = 4096
WITHOUT_REPLICAS = df.distribute.ShardedStrategy, df.distribute.PipelineStrategy
model, session, steps, others, scripts = Training(WIDTH), None, [], {}, []


def devices():
    return [asdict(device) for device in session.devices]


def list_devices():
    return [asdict(device) for device in df.list_devices()]


def open_session(devices, environment=(), **arguments):
    global session
    close()
    os.environ.update(environment)
    try:
        session = model.open(devices=_request(devices), **arguments)
    finally:
        for name in environment:
            del os.environ[name]
    steps.clear()
    return [f"{device.host} {device.name[12:]}" for device in session.devices]


def _request(devices):
    if not isinstance(devices, list):
        return devices
    return [df.LogicalDevice(**x) if isinstance(x, dict) else x for x in devices]


def close():
    if session:
        session.close()


def update_devices(devices):
    session.update_devices(_request(devices))
    return [device.host for device in session.devices]


def train(count):
    for _ in range(count):
        steps.append(model.step(session, len(steps)))


def train_until_devices_change():
    before, deadline = session.devices, time.monotonic() + 120
    while session.devices == before and time.monotonic() < deadline:
        train(1)
        time.sleep(0.02)
    train(2)
    return [device.host for device in session.devices]


def kill_in(device, phase, fraction):
    plant(session, device, phase, fraction)


def open_without_replicas(devices):
    """A sharded Session and a pipelined one, beside the usual one, each after three steps."""
    for strategy in WITHOUT_REPLICAS:
        other = model.open(devices=_request(devices), strategy=strategy(), deterministic=True)
        others[other] = [model.step(other, number) for number in range(3)]


def finish_without_replicas():
    while others:
        other, losses = others.popitem()
        with other:
            _check(other, [*losses, model.step(other, len(losses))])


def open_pytorch(devices):
    from tests.cluster import pytorch

    scripts.extend(pytorch.Script(x(), _request(devices)) for x in WITHOUT_REPLICAS)


def finish_pytorch():
    while scripts:
        scripts.pop().finish()


def check_against_one_device():
    _check(session, steps)


def _check(session, steps):
    with LocalSession(graph=model.graph, devices=[df.LogicalDevice("CPU", driver="numpy")]) as one:
        expected = [model.step(one, number) for number in range(len(steps))]
        np.testing.assert_allclose(steps, expected, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(model.state(session), model.state(one), rtol=1e-3, atol=1e-3)
    assert session.run(model.count) == len(steps)


def copy_large_variables():
    """One has replicas, and one is only on the last device."""
    given = np.arange(5_000_000, dtype=np.float32)
    with model.graph.as_default():
        variables = [df.Variable(given)]
        with df.device(session.devices[-1].name):
            variables.append(df.Variable(given))
        step = [x.assign(x * 2).op for x in variables]
    shared, far = (x.op.name for x in variables)
    session.run(step)
    session._copy_to_variables({shared: given[::-1]})
    session.run(step)
    found = session._read_variables([shared, far])
    np.testing.assert_equal(found, {shared: given[::-1] * 2, far: given * 4})


def object_store_bytes():
    """How much of /dev/shm is in use on this host and on the last device's."""

    def used():
        return np.int64(shutil.disk_usage("/dev/shm").used)

    with model.graph.as_default(), df.device(session.devices[-1].name):
        return int(session.run(df.py_func(used, [], df.int64)) + used())


def train_with_servers(devices):
    """With the last worker slow, backup workers leave it out and asynchronous steps overtake it."""
    close()
    where = {"devices": _request(devices), "deterministic": True}
    servers = df.distribute.ParameterServerStrategy
    with df.Graph().as_default():
        wide, oracle = dense(300), Oracle()
        with df.Session(strategy=servers(servers=2, backup_workers=1), **where) as backed:
            slow_down(backed, 3, 0.5)
            for number in range(6):
                feeds = wide.feeds(number, 8)
                backed.run(wide.step, feeds)
                oracle.run(wide.step, {x: rows[:4] for x, rows in feeds.items()})
            assert_same_state(wide.state(backed), wide.state(oracle))
        ledger = Ledger(12)
        with df.Session(strategy=servers(servers=2, synchronous=False), **where) as overlapped:
            slow_down(overlapped, 3, 0.2)
            for number in range(12):
                overlapped.run(ledger.step, {ledger.number: [number]})
            return ledger.staleness(overlapped).tolist()


def free_cpus():
    from workers.cluster import connection

    connection.join(None)
    return sys.modules["ray"].available_resources().get("CPU", 0)


def cores_beside_other_work():
    """How many cores a device of this host gets, while other Ray work holds one."""
    from ray.util import placement_group, remove_placement_group

    group = placement_group([{"CPU": 1, "node:__internal_head__": 0.01}])
    assert group.wait(30)
    while free_cpus() == 4:
        time.sleep(0.05)
    open_session(1, deterministic=True)
    remove_placement_group(group)
    return len(os.sched_getaffinity(session.devices[0].pid))


def holds_every_core():
    from workers.cluster import reservation

    return reservation.holds_every_core()


def links():
    topology = session._device_set.plans._planner.topology
    count = range(len(topology.devices))
    return [[asdict(topology.link(one, other)) for other in count] for one in count]


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        function, arguments, named = json.loads(line)
        value = error = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                value = globals()[function](*arguments, **named)
            except Exception:
                error = traceback.format_exc()
        said = " ".join(str(x.message) for x in caught if x.category is UserWarning)
        print(json.dumps([value, error, said]), file=answers, flush=True)


if __name__ == "__main__":
    main()
