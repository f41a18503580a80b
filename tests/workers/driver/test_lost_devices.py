"""GPUs that hang, are reset or fill up: simulated GPUs whose driver is made to misbehave."""

import ctypes
import threading
from functools import cache
from unittest.mock import Mock

import numpy as np
import psutil
import pyopencl as cl
import pytest

import dataflow as df
from tests.workers.driver.test_mishaps import inject_after_commit
from tests.workers.driver.test_recovery import in_worker
from tests.workers.training import Training
from workers.backends import health
from workers.session import LocalSession

OUT_OF_RESOURCES = cl.status_code.OUT_OF_RESOURCES
MIRRORED = {"devices": 2, "strategy": df.distribute.MirroredStrategy()}


class Driver:
    """Stands between the backends and pyopencl, and passes on all but what it is told to spoil."""

    def __init__(self, patch=setattr):
        self.launches, self.waits, self.unblock = {}, {}, threading.Event()
        launch, finish = cl.enqueue_nd_range_kernel, cl.CommandQueue.finish

        def spoilt(faults, real):
            def call(queue, *arguments, **named):
                faults.get(queue.int_ptr, lambda: None)()
                return real(queue, *arguments, **named)

            return call

        patch(cl, "enqueue_nd_range_kernel", spoilt(self.launches, launch))
        patch(cl.CommandQueue, "finish", spoilt(self.waits, finish))

    def hang(self):
        self.unblock.wait(60)
        raise error(OUT_OF_RESOURCES)


def error(code):
    return cl.RuntimeError(cl._cl._ErrorRecord("clFinish", code, ""))


def failing(code, times=1000):
    fates = iter([True] * times)

    def fail():
        if next(fates, False):
            raise error(code)

    return fail


def reset(driver, backend, code=OUT_OF_RESOURCES):
    driver.launches[backend.queue.int_ptr] = driver.waits[backend.queue.int_ptr] = failing(code)


def reset_while_updating(driver, backend, session):
    inject_after_commit(session, 1, lambda: reset(driver, backend))


def nvidia_watchdog(driver, backend):
    driver.waits[backend.queue.int_ptr] = failing(cl.status_code.INVALID_COMMAND_QUEUE, times=1)


def failed_event(driver, backend):
    reset(driver, backend, cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST)


def hang_after_the_error(driver, backend):
    def wait():
        driver.launches[backend.queue.int_ptr] = driver.hang
        raise error(OUT_OF_RESOURCES)

    driver.waits[backend.queue.int_ptr] = wait


def memory_wiped(driver, backend):
    cl.enqueue_copy(backend.queue, backend._health._memory, np.zeros(1, np.uint32))
    driver.waits[backend.queue.int_ptr] = failing(OUT_OF_RESOURCES, times=1)


def endless_kernel(driver, backend):
    driver.waits[backend.queue.int_ptr] = driver.hang


@pytest.fixture
def driver(monkeypatch, simulated_gpus):
    simulated_gpus(2)
    monkeypatch.setenv("DATAFLOW_PATIENCE", "2")
    driver = Driver(monkeypatch.setattr)
    yield driver
    driver.unblock.set()


def backend_of(session, device):
    worker_group = session._runner.worker_group
    return (
        worker_group.handles[device]._call.__self__._worker_sessions[worker_group.session]._backend
    )


@cache
def undisturbed():
    model = Training()
    with LocalSession(graph=model.graph, **MIRRORED) as session:
        return [model.step(session, number) for number in range(3)], model.state(session)


@pytest.mark.filterwarnings("ignore:.* has taken")
@pytest.mark.parametrize(
    ("device", "mishap", "words"),
    [
        (0, reset, "OUT_OF_RESOURCES, and then a trivial kernel failed"),
        (1, reset_while_updating, "a trivial kernel failed"),
        (1, failed_event, "a trivial kernel failed"),
        (1, nvidia_watchdog, "INVALID_COMMAND_QUEUE"),
        (0, hang_after_the_error, "a trivial kernel did not end"),
        (1, memory_wiped, "memory wiped"),
        (1, endless_kernel, "its work has not ended"),
    ],
)
def test_a_lost_gpu_is_replaced_and_its_step_counts_once(
    device, mishap, words, driver, local_session, monkeypatch
):
    (expected, final), model = undisturbed(), Training()
    session = local_session(graph=model.graph, **MIRRORED)
    got, lost = [model.step(session, 0)], backend_of(session, device)
    monkeypatch.setattr(health, "_STALL_PATIENCES", 1 if mishap is endless_kernel else 10)
    mishap(driver, lost, *([session] if mishap is reset_while_updating else []))
    with pytest.warns(UserWarning, match=f"GPU:{device} .* lost its device.*{words}.*No step was"):
        got.append(model.step(session, 1))
    np.testing.assert_array_equal([*got, model.step(session, 2)], expected)
    np.testing.assert_array_equal(model.state(session), final)
    assert backend_of(session, device).context != lost.context


@pytest.mark.parametrize("faults", ["launches", "waits"])
@pytest.mark.parametrize("code", [OUT_OF_RESOURCES, cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE])
def test_a_full_gpu_keeps_its_worker_and_its_variables(faults, code, driver, local_session):
    total, x = df.Variable(1.0), df.placeholder(df.float32, [3])
    step = total.assign_add(df.reduce_sum(x)) * df.cumsum(x)
    session = local_session(devices=1)
    session.run(step, {x: [1, 1, 1]})
    backend = backend_of(session, 0)
    getattr(driver, faults)[backend.queue.int_ptr] = failing(code, times=1)
    with pytest.raises(df.errors.ResourceExhaustedError):
        session.run(step, {x: [1, 1, 1]})
    assert session.run(total) == 4 and backend_of(session, 0) is backend


@pytest.mark.parametrize("code", health._SHORTAGES)
def test_a_gpu_too_full_for_the_trivial_kernel_keeps_its_variables(
    code, driver, local_session, monkeypatch
):
    total, session = df.Variable(1.0), local_session(devices=1)
    session.run(step := total.assign_add(df.reduce_sum(df.Variable([1.0, 2.0]))))
    backend = backend_of(session, 0)
    launch, queue = cl.enqueue_nd_range_kernel, backend.queue.int_ptr
    driver.launches[queue] = failing(code, times=2)
    with pytest.raises(df.errors.ResourceExhaustedError):
        session.run(step)
    # A kernel that is accepted and then fails leaves the count as it was.
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *_: Mock(wait=failing(code)))
    backend._health.examine(error(OUT_OF_RESOURCES))
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch)
    driver.launches[queue] = failing(code, times=1)
    with pytest.raises(df.errors.ResourceExhaustedError):
        session.run(step)
    assert session.run(step) == 7 and backend_of(session, 0) is backend


def test_a_gpu_that_is_only_slow_is_waited_for(driver, local_session, monkeypatch):
    x = df.placeholder(df.float32, [64, 64])
    product, session = df.matmul(x, x), local_session(devices=1)
    session.run(product, {x: np.eye(64)})
    backend = backend_of(session, 0)
    monkeypatch.setattr(health, "_STALL_PATIENCES", 0)
    monkeypatch.setattr(health, "_SLOWEST_FLOPS", 1e4)
    driver.waits[backend.queue.int_ptr] = lambda: driver.unblock.wait(1.6)
    np.testing.assert_array_equal(session.run(product, {x: np.eye(64)}), np.eye(64))
    assert backend_of(session, 0) is backend


def test_the_only_copy_on_a_reset_gpu_is_named_and_not_read(driver, local_session):
    total = df.Variable(1.0, name="total")
    session = local_session(devices=1)
    session.run(total.assign_add(1.0))
    reset(driver, backend_of(session, 0))
    with pytest.raises(df.errors.UnavailableError, match=r"hung or been reset.*held 'total'"):
        session.run(total + 1)
    total.load(5.0, session)
    assert session.run(total + 1) == 6


def test_the_others_go_on_without_a_gpu_that_does_not_open_again(
    driver, local_session, monkeypatch
):
    def gone(_):
        raise df.errors.UnavailableError("The driver does not list it.")

    (expected, _), model = undisturbed(), Training()
    session = local_session(graph=model.graph, **MIRRORED)
    model.step(session, 0)
    reset(driver, backend_of(session, 1))
    monkeypatch.setattr(
        session._runner.worker_group.handles[1]._call.__self__, "_make_backend", gone
    )
    with pytest.warns(UserWarning, match="does not list it. The Session goes on without .*GPU:1"):
        np.testing.assert_allclose(model.step(session, 1), expected[1], atol=1e-6)
    assert len(session.devices) == 1 and session.run(model.count) == 2


@pytest.mark.filterwarnings("ignore:.* has taken")
def test_an_actor_whose_gpu_was_lost_is_never_used_again(driver):
    def reset_there(worker_session):
        reset(Driver(), worker_session._backend)

    def hang_with_pythons_lock(worker_session):
        driver = Driver()
        driver.hang = lambda: ctypes.PyDLL(None).sleep(60)
        hang_after_the_error(driver, worker_session._backend)

    (expected, _), model = undisturbed(), Training()
    with model.open(devices=2) as session:
        model.step(session, 0)
        for number, mishap in enumerate((reset_there, hang_with_pythons_lock), 1):
            kept, process = session.devices[0].pid, psutil.Process(session.devices[1].pid)
            in_worker(session, 1, mishap)
            with pytest.warns(UserWarning, match="GPU:1 .* A new worker has taken over"):
                np.testing.assert_array_equal(model.step(session, number), expected[number])
            process.wait(30)
            assert session.devices[0].pid == kept
