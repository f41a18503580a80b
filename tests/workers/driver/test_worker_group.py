"""The driver's waits for calls, on workers that answer when the test says so."""

import warnings
from concurrent.futures import Future

import pytest
import ray.exceptions

from dataflow import errors
from workers.cluster import fleet, remote
from workers.cluster.object_store import StoreDriverEnd
from workers.cluster.remote import translated
from workers.driver.worker_group import WorkerGroup
from workers.runtime.worker_session import Status
from workers.support.liveness import WorkerDied
from workers.transport.base import GONE, NO_PAYLOAD, START


def answered(value):
    future = Future()
    future.set_result(value)
    return future


class Slow:
    """A worker that answers `load` and `open` only when told to."""

    def __init__(self, pings=True):
        self.pings, self.slow, self.healthy = pings, Future(), None

    def call(self, session, method, *arguments):
        if method == "status":
            return answered(Status(False, None, ())) if self.pings else Future()
        return self.slow if method in ("load", "open") else answered(True)

    def is_stopped(self, pid):
        return answered(False)

    def release(self, *, healthy):
        self.healthy = healthy


def worker_group_of(worker):
    worker_group = WorkerGroup([worker], ["CPU:0"])
    worker_group.pids = [7]
    return worker_group


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setenv("DATAFLOW_PATIENCE", "0.01")
    monkeypatch.setattr("workers.driver.worker_group._USUAL_CALL_SECONDS", 0.01)
    monkeypatch.setattr("workers.driver.worker_group._CLOSE_SECONDS", 0.01)
    monkeypatch.setattr("workers.driver.watchdog._ANSWER_SECONDS", 0.01)


def abandon(worker_group, method):
    """The stall warning, as an error, ends the wait as Ctrl-C would."""
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning) as caught:
        worker_group.call(method, {0: ()})
    return str(caught.value)


def test_a_long_call_gives_a_warning_that_names_the_work_and_the_worker():
    said = abandon(worker_group_of(Slow()), "load")
    assert "Building a run's kernels has taken" in said and "CPU:0 (pid 7) is still at it" in said


def test_a_worker_whose_open_could_be_overtaken_by_close_is_not_used_again():
    worker_group = WorkerGroup([worker := Slow()], ["CPU:0"])
    assert "Starting the workers" in abandon(worker_group, "open")
    worker_group.close()
    assert worker.healthy is False


def test_an_abandoned_call_is_awaited_before_a_run():
    worker_group = worker_group_of(worker := Slow())
    abandon(worker_group, "load")
    worker.slow.set_exception(WorkerDied())
    with pytest.raises(errors.UnavailableError, match=r"CPU:0 .* has died"):
        worker_group.settle()


@pytest.mark.filterwarnings("ignore:.*has taken")
def test_the_timeout_of_a_call_is_for_pings_unless_it_is_part_of_a_run():
    worker_group = worker_group_of(Slow(pings=False))
    worker_group.timeout = 0.1
    with pytest.raises(errors.DeadlineExceededError, match="The call had not ended"):
        worker_group.call_in_run(0, "load", (), "The call", spent=0.0)
    with pytest.raises(errors.DeadlineExceededError, match="No answer came from CPU:0"):
        worker_group.call("load", {0: ()})


@pytest.mark.parametrize(
    ("error", "meaning"),
    [
        (ray.exceptions.OutOfMemoryError("killed"), WorkerDied),
        (ray.exceptions.NodeDiedError("gone"), WorkerDied),
        (ray.exceptions.ObjectStoreFullError("full"), errors.ResourceExhaustedError),
        (ray.exceptions.RayTaskError("call", "", KeyError("own"), "worker", 1, "host"), KeyError),
    ],
)
def test_rays_errors_are_translated(error, meaning):
    assert type(translated(error)) is meaning


def test_nothing_calls_a_ray_that_the_user_has_shut_down(monkeypatch):
    monkeypatch.setattr("workers.cluster.object_store.job", iter(["first", None, None]).__next__)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    for name in ("nodes", "wait", "get_runtime_context"):
        monkeypatch.setattr(ray, name, lambda *_, **__: pytest.fail("It would start Ray."))
    for use in (fleet.nodes, remote.here):
        with pytest.raises(errors.UnavailableError, match="shut down"):
            use()
    transport = StoreDriverEnd(0, [None])
    transport.post(0, START, 1, 0, NO_PAYLOAD)
    assert [message[0] for message in transport.receive(1)] == [GONE]
