"""Whether times that are taken now are worth keeping."""

import time

# Long enough to span several of the scheduler's time slices.
_TRIAL_SECONDS = 0.03
_IDLE_SHARE = 0.8


def is_busy() -> bool:
    """Whether a thread that wants a core all the time is kept waiting for one."""
    start, used = time.perf_counter(), time.thread_time()
    while (elapsed := time.perf_counter() - start) < _TRIAL_SECONDS:
        pass
    return time.thread_time() - used < _IDLE_SHARE * elapsed
