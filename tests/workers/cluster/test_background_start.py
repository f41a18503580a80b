"""A Session opens before its workers are up. Here they are held back until a file appears."""

import pytest

from tests.workers.cluster.scripts import at_startup, run
from tests.workers.cluster.test_private_ray import await_ends

HELD_BACK = """
    import os, sys, time

    if sys.argv[0].endswith("worker_main.py"):
        while not os.path.exists(os.environ["GATE"]):
            time.sleep(0.05)
"""


def gated(source, folder, **more):
    opener = "\n        def open_gate(): open(os.environ['GATE'], 'w').close()"
    settings = at_startup(folder, HELD_BACK) | {"GATE": str(folder / "gate")}
    return run(opener + source, **settings, **more)


def test_all_but_a_run_is_done_while_the_workers_start(tmp_path):
    source = """
        import gc, weakref
        v = df.Variable(df.zeros([1 << 16]))
        step = df.reduce_max(v.assign_add(df.ones_like(v)))
        with df.device("/task:0/device:CPU:0"):
            speaks = df.py_func(lambda: print(os.environ.get("DATAFLOW_PATIENCE")), [], [])
        closed, dropped = opened(), weakref.ref(opened())
        closed.close()
        gc.collect()
        print(dropped(), closed.devices[0].pid)

        os.environ["DATAFLOW_PATIENCE"] = "77"
        session = opened(timeout=60)
        del os.environ["DATAFLOW_PATIENCE"]
        session.run(v.initializer)
        v.load(np.full(1 << 16, 2.0), session)
        print(session.plan(step).predicted_seconds > 0)
        if not (child := os.fork()):
            sys.exit(3 if session.devices[0].pid is None else 4)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        try:
            session.run(step)
        except KeyboardInterrupt:
            open_gate()
        print(session.run(step), psutil.Process(session.devices[0].pid).name())
        session.run(speaks)
    """
    lines, said = gated(source, tmp_path)
    assert lines[:4] == ["None None", "True", "3", "3.0 ray::Dataflow"] and said == ""
    # What a worker prints just before the script ends is not lost.
    assert len(lines) == 5 and lines[4].endswith(" 77")


def test_a_script_that_ends_before_its_workers_are_up_leaves_nothing_behind(tmp_path):
    source = """
        session = opened(2)
        while not own("worker_main.py"):
            time.sleep(0.05)
        print([x.pid for x in psutil.Process().children(recursive=True)])
    """
    (pids,), said = gated(source, tmp_path)
    assert said == ""
    await_ends(pids)


def test_a_worker_that_cannot_start_fails_the_first_run_and_ray_can_be_replaced(tmp_path):
    source = """
        os.environ["DATAFLOW_SCHEDULE"] = "tpu"
        bad = df.Session(deterministic=True)
        open_gate()
        for _ in range(2):
            try:
                bad.run(df.Variable(1.0))
            except ValueError as error:
                print("tpu" in str(error))
        bad.close()
        del os.environ["DATAFLOW_SCHEDULE"]

        os.remove(os.environ["GATE"])
        orphaned = opened(2)
        own("raylet")[0].kill()
        open_gate()
        print(orphaned.run(df.Variable(1.0) + 1))
    """
    assert gated(source, tmp_path)[0] == ["True", "True", "2.0"]


@pytest.mark.long
def test_with_the_switch_off_opening_waits():
    source = "print(opened()._runner.is_connected)"
    assert run(source, DATAFLOW_DISABLE="background_start")[0] == ["True"]
