"""Ways to hold up one worker of a Session, and to see what it has done."""

import time
from contextlib import contextmanager
from threading import Event


def with_tenant(session, device, function):
    """Calls `function` with the Session's Tenant, in the worker's process."""
    crew = session._runner.crew
    number, handle = crew.session, crew.handles[device]
    if not hasattr(handle, "actor"):
        return function(handle._call.__self__._tenants[number])
    import ray

    return ray.get(handle.actor.__ray_call__.remote(lambda x: function(x._inner._tenants[number])))


def before_computing(session, device, action):
    """Has the worker do `action` first, in each run that the Session may go on without."""

    def install(tenant):
        run = type(tenant)._run

        def acting(kind, plan):
            assignment = tenant._assignments.get(plan)
            if assignment and (assignment.may_lag or not assignment.edges):
                action()
            run(tenant, kind, plan)

        tenant._run = acting

    with_tenant(session, device, install)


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
