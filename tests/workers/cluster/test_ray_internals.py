"""Each patch of Ray, and each private call, still has its effect in the installed version."""

import ast

import pytest
import ray

from tests.workers.cluster.scripts import run
from tests.workers.cluster.test_processes import no_network
from workers.cluster import ray_internals

# Ray reads its settings as it is imported, so importing it first is the harder case.
OBSERVED = """
    import ray
    from ray._private import services, worker
    from ray._private.runtime_env import uv_runtime_env_hook
    from workers.cluster import private_ray, ray_internals

    hooked, original = [], services.start_raylet
    uv_runtime_env_hook._get_uv_run_cmdline = lambda: hooked.append("uv")
    # Should the patch be missed, the server that asks where it is must still not start.
    services.start_api_server = lambda *_, **__: hooked.append("api server") or (None, None)
    session = opened()
    session.run(df.constant(1))
    private, context = private_ray.joined(), ray.get_runtime_context()
    raylet = psutil.Process(private.supervisor.processes["raylet"].pid)
    with df.device("/task:0/device:CPU:0"):
        named = df.py_func(lambda: np.int64(os.environ["RAY_RAYLET_PID"]), [], df.int64)
    caught = open("/proc/self/status").read().split("SigCgt:")[1].split()[0]
    seen = {
        "uv's hook and the api server": not hooked,
        "loopback": context.gcs_address.startswith("127.0.0.1:"),
        "SIGTERM": not int(caught, 16) & 1 << signal.SIGTERM - 1,
        "excepthook": sys.excepthook is sys.__excepthook__,
        "processes": [raylet] == own("raylet") and "gcs_server" in private.supervisor.processes,
        "agents": sum("agent_main.py" in "".join(x.cmdline()[:4]) for x in raylet.children()) == 2,
        "no other process": len(psutil.Process().children(recursive=True)) == 6,
        "no web server": "aiohttp" not in sys.modules,
        "workers": bool(session.run(named) == os.getpid()),
        "undone": services.start_raylet is original,
        "head": ray_internals.started_here(),
        "CPUs": ray_internals.free_cpus()[context.get_node_id()] == ray.cluster_resources()["CPU"],
    }

    ray_internals.filter_raylet_messages(lambda text: seen.update(filter="hush" in text) or True)
    seen["filter"] = False
    ray._private.utils.push_error_to_driver(worker.global_worker, "test", "hush")
    for _ in range(600):
        time.sleep(0 if seen["filter"] else 0.1)

    task = ray.remote(runtime_env={"env_vars": {"A": "b"}})(lambda: os.environ["A"])
    seen["an agent on demand"] = ray.get(task.remote()) == "b"

    session.close()
    ray.shutdown()
    ray.init = lambda: hooked.append("init")
    try:
        ray.nodes()
    except ray.exceptions.RaySystemError:
        seen["no second Ray"] = "init" not in hooked and ray_internals.joined_node() is None
    print(seen)
"""


def test_every_patch_takes_effect():
    (printed,), said = run(OBSERVED, before=no_network())
    seen = ast.literal_eval(printed)
    assert [name for name, holds in seen.items() if not holds] == []
    assert "no second Ray" in seen and "hush" not in said


@pytest.mark.parametrize("name", ["services.start_api_server", "ray_constants.ENABLE_RAY_CLUSTER"])
def test_ray_does_not_start_without_a_name_that_is_patched(name, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("It started."))
    monkeypatch.delattr(f"ray._private.{name}")
    with pytest.raises(AttributeError, match=name.partition(".")[2]):
        ray_internals.init(None, {})


def test_the_object_store_is_cut_to_a_limit_as_far_as_ray_allows():
    least, usual = ray_internals.object_store_bytes(1), ray_internals.object_store_bytes(1 << 60)
    assert 1 < least < usual < 1 << 60 and ray_internals.object_store_bytes(least + 1) == least + 1
