"""A script outlives its private Ray, which starts under any limits and any GPU masks."""

import ast
import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.workers.cluster.scripts import at_startup, run
from tests.workers.cluster.test_actors import wait_until
from tests.workers.cluster.test_processes import alive
from workers.cluster import masks

long = pytest.mark.long


def await_ends(printed):
    left = []
    for pid in ast.literal_eval(printed):
        with suppress(psutil.NoSuchProcess):
            left.append(psutil.Process(pid))
    wait_until(lambda: not any(map(alive, left)))


# The variable has no replica, and is too large for Ray to send without its object store.
FAILURE = """
    name, how, transport, pause, folder = sys.argv[1:]
    v, x = df.Variable(np.zeros(1 << 16, np.float32)), df.placeholder(df.float32, [None])
    step, feed = df.assign_add(v, x), {x: np.ones(1 << 16, np.float32)}
    session = opened(transport=transport)
    steps = session.run(step, feed)[0]

    import ray
    ray.get(ray.remote(runtime_env={"env_vars": {"A": "b"}})(lambda: 0).remote())
    (agent,) = own("ray::RuntimeEnvAgent")
    agent.kill()
    family = psutil.Process().children(recursive=True)
    (victim,) = own(name)
    if transport == "ray":
        # Ray ends a worker that is reading its object store at that very moment.
        victim.kill()
        time.sleep(1)
    else:
        threading.Timer(1, victim.send_signal, [int(how)]).start()
    end = time.monotonic() + float(pause)
    while time.monotonic() < end:
        steps += 1
        assert session.run(step, feed)[-1] == steps
        time.sleep(0.01)

    saver = df.train.Saver()
    path = saver.save(session, folder + "/model")
    later = opened(2)
    saver.restore(later, path)
    print(later.run(step, feed)[-1] - steps, session.run(step, feed)[-1] - steps)
    print([x.pid for x in family + psutil.Process().children(recursive=True)])
"""


@pytest.mark.parametrize(
    ("name", "how", "transport", "pause"),
    [
        ("raylet", signal.SIGKILL, "ray", 3),
        ("gcs_server", signal.SIGKILL, "auto", 5),
        ("gcs_server", signal.SIGTERM, "auto", 3),
        pytest.param("raylet", signal.SIGKILL, "auto", 40, marks=long),
        pytest.param("gcs_server", signal.SIGKILL, "ray", 3, marks=long),
        pytest.param("gcs_server", signal.SIGKILL, "auto", 80, marks=long),
        pytest.param("gcs_server", signal.SIGSTOP, "auto", 2, marks=long),
        pytest.param("raylet", signal.SIGSTOP, "auto", 2, marks=long),
    ],
)
def test_training_goes_on_with_its_variables_when_ray_fails(name, how, transport, pause, tmp_path):
    # With Ray's own timeout shortened, a client that still heeded it would exit within the test.
    settings = {"RAY_gcs_rpc_server_reconnect_timeout_s": "1"}
    if how == signal.SIGSTOP:
        settings["DATAFLOW_PATIENCE"] = "5"
    (results, pids), said = run(FAILURE, name, int(how), transport, pause, tmp_path, **settings)
    assert results == "1.0 1.0"
    assert said.count(f"The private Ray has failed: its {name} ") == 1 and "(raylet)" not in said
    await_ends(pids)


@long
def test_a_raylet_that_is_told_to_end_takes_the_workers_and_the_session_goes_on():
    source = """
        step = df.assign_add(v := df.Variable(0.0), 1.0)
        session = opened()
        session.run(step)
        (raylet,), (worker,) = own("raylet"), own("ray::Dataflow")
        raylet.terminate()
        worker.wait(60)
        try:
            session.run(step)
        except df.errors.UnavailableError as error:
            print("No replica held 'Variable'" in str(error))
        session.run(v.initializer)
        print(session.run(step))
    """
    assert run(source)[0] == ["True", "1.0"]


@long
@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_rows_that_went_with_ray_give_an_error_and_the_session_goes_on(name):
    source = f"""
        session = opened()
        import ray.data
        rows = ray.data.from_numpy(np.split(np.ones((40, 1 << 15), np.float32), 20))
        batch = df.data.Dataset.from_ray(rows, 2).repeat().make_one_shot_iterator().get_next()
        step = df.assign_add(v := df.Variable(0.0), df.reduce_mean(batch["data"]))
        session.run(step)
        own({name!r})[0].kill()
        try:
            while True:
                session.run(step)
        except df.errors.UnavailableError:
            session.run(v.initializer)
            print(session.run(v + 2))
    """
    assert run(source)[0] == ["2.0"]


@long
@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
@pytest.mark.parametrize(("ending", "status"), [("1 / 0", 1), ("ray.shutdown(); exit(7)", 7)])
def test_a_script_whose_ray_has_failed_ends_as_it_would_have(name, ending, status):
    source = f"""
        session = opened()
        import ray
        own({name!r})[0].kill()
        time.sleep(1)
        {ending}
    """
    _, said = run(source, status=status)
    assert ("ZeroDivisionError" in said) == (status == 1)


@long
@pytest.mark.parametrize(
    ("name", "outcome"), [("raylet", "2.0"), ("gcs_server", "its gcs_server has ended by signal 9")]
)
def test_a_death_as_ray_starts_gives_another_start_or_an_error(name, outcome):
    source = f"""
        def kill():
            while not own("raylet"):
                time.sleep(0.002)
            print([x.pid for x in psutil.Process().children(recursive=True)])
            own({name!r})[0].kill()

        threading.Thread(target=kill).start()
        try:
            print(opened().run(df.Variable(1.0) + 1))
        except df.errors.UnavailableError as error:
            print(error)
    """
    (pids, line), _ = run(source)
    assert outcome in line
    await_ends(pids)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -9),
        pytest.param("os.kill(os.getpid(), signal.SIGINT)", 130, marks=long),
        pytest.param("[x.terminate() for x in [*family, psutil.Process()]]", -15, marks=long),
    ],
)
def test_a_script_that_is_ended_as_ray_starts_leaves_nothing_behind(ending, status):
    source = f"""
        from workers.cluster import private_ray

        def end():
            while not own("raylet"):
                time.sleep(0.002)
            family = psutil.Process().children(recursive=True)
            print(private_ray._latest._folder, [x.pid for x in family], sep="\\n", flush=True)
            {ending}

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=end).start()
        try:
            opened()
        except KeyboardInterrupt:
            sys.exit(130)
    """
    (folder, pids), _ = run(source, status=status)
    await_ends(pids)
    assert not os.path.exists(folder)


def test_the_logs_of_a_failed_start_stay():
    source = """
        from workers.cluster import ray_settings

        ray_settings.init = lambda *_: 1 / 0
        try:
            opened()
        except df.errors.UnavailableError as error:
            print(str(error).partition("logs are under ")[2].removesuffix(".)"))
        print([x.pid for x in psutil.Process().children(recursive=True)])
    """
    (folder, pids), _ = run(source)
    await_ends(pids)
    os.rmdir(folder)


@pytest.mark.parametrize(
    "limit",
    [
        f"--as={10 << 30}",
        pytest.param(f"--as={4 << 30}", marks=long),
        pytest.param(f"--fsize={1 << 30}", marks=long),
    ],
)
def test_a_small_model_runs_under_a_limit(limit):
    source = """
        x = df.placeholder(df.float32, [None])
        step = df.assign_add(df.Variable(0.0), df.reduce_sum(x))
        for transport in "auto", "ray":
            with df.Session(deterministic=True, transport=transport) as session:
                print(session.run(step, {x: np.ones(1 << 20, np.float32)}).item())
    """
    assert run(source, before=["prlimit", limit])[0] == ["1048576.0"] * 2


def test_a_forked_child_may_end_as_any_program_does():
    source = """
        import atexit
        step, session = df.assign_add(df.Variable(0.0), 1.0), opened()
        session.run(step)
        if not (child := os.fork()):
            signal.alarm(60)
            atexit.register(print, "the child's handlers ran")
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), session.run(step))
    """
    assert run(source)[0] == ["the child's handlers ran", "3 2.0"]


# Ray asks this library whether the host has AMD's GPUs.
TWO_AMD_GPUS = """
    import sys
    from types import SimpleNamespace

    nothing = lambda: None
    sys.modules["ray._private.thirdparty.pyamdsmi"] = library = SimpleNamespace(
        smi_initialize=nothing, smi_shutdown=nothing, smi_get_device_count=lambda: 2
    )
"""


def test_workers_have_exactly_the_scripts_gpu_masks(tmp_path):
    source = """
        names = [f"{x}_VISIBLE_DEVICES" for x in ("ROCR", "HIP", "CUDA")]

        def masks():
            return np.array([int(os.environ.get(name, -1)) for name in names], np.int64)

        with df.device("/task:0/device:CPU:0"):
            in_worker = df.py_func(lambda: np.append(masks(), os.getpid()), [], df.int64)
        for _ in range(2):
            with opened() as session:
                *seen, pid = session.run(in_worker).tolist()
                print(seen, masks().tolist(), pid == session.devices[0].pid)
            os.environ["ROCR_VISIBLE_DEVICES"] = "0"
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        print(sys.modules["ray"].cluster_resources()["GPU"])
    """
    given = {"ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "3", masks.RAY_HIDES: "1"}
    lines, _ = run(source, **given, **at_startup(tmp_path, TWO_AMD_GPUS))
    assert lines == ["[1, -1, 3] [1, -1, 3] True", "[0, -1, -1] [0, -1, -1] True", "1.0"]


@pytest.mark.parametrize(
    ("rocr", "hip", "added"),
    [("4,GPU-abc", None, "0,1"), ("", None, ""), ("1", "0", None), (None, None, None)],
)
def test_the_mask_that_ray_demands_hides_nothing_more(rocr, hip, added, monkeypatch):
    given = {"ROCR_VISIBLE_DEVICES": rocr, "HIP_VISIBLE_DEVICES": hip}
    monkeypatch.setattr("os.environ", {name: x for name, x in given.items() if x is not None})
    assert masks.for_ray().get("HIP_VISIBLE_DEVICES") == added


def test_on_a_cluster_that_hides_gpus_an_actor_takes_its_hosts_masks(monkeypatch):
    environment = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", masks.RAY_HIDES: "1"}
    environment["RAY_RAYLET_PID"] = str(psutil.Process().pid)
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr(psutil.Process, "environ", lambda _: {"CUDA_VISIBLE_DEVICES": "2,3"})
    masks.adopt(None)
    assert masks.of(environment) == (("CUDA_VISIBLE_DEVICES", "2,3"),)
