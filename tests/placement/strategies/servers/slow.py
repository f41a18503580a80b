"""Ways to hold up one worker of a Session, and to see what it has done."""

import time
from contextlib import contextmanager
from threading import Event


def with_worker_session(session, device, function):
    """Calls `function` with the Session's WorkerSession, in the worker's process."""
    worker_group = session._runner.worker_group
    number, handle = worker_group.session, worker_group.handles[device]
    if not hasattr(handle, "actor"):
        return function(handle._call.__self__._worker_sessions[number])
    import ray

    return ray.get(
        handle.actor.__ray_call__.remote(lambda x: function(x._inner._worker_sessions[number]))
    )


def before_computing(session, device, action):
    """Has the worker do `action` first, in each run that the Session may go on without."""

    def install(worker_session):
        run = type(worker_session)._run

        def acting(kind, plan):
            assignment = worker_session._assignments.get(plan)
            if assignment and (assignment.may_lag or not assignment.edges):
                action()
            run(worker_session, kind, plan)

        worker_session._run = acting

    with_worker_session(session, device, install)


def slow_down(session, device, seconds):
    before_computing(session, device, lambda: time.sleep(seconds))


@contextmanager
def held(session, *devices):
    """These workers, which are threads, compute nothing until the block ends."""
    released = Event()
    for device in devices:
        before_computing(session, device, released.wait)
    try:
        yield
    finally:
        released.set()
