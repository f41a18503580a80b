"""Sessions on a real cluster: `head`, which runs the driver, and `second`.

The tests share the cluster and the driver. One that ruins a host brings its own.
"""

import os
import re
import signal
import sys
import time

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.cluster.hosts import DISK, Cluster, why_not
from tests.placement.dashboard.browsing import amount, chromium, rows, tab, watched_page
from tests.workers.driver.test_recovery import PHASES
from workers.cli import main

PORTS = "7000-7049"
NO_OPENCL = {"OCL_ICD_VENDORS": "libnothing.so", "OCL_ICD_FILENAMES": ""}


def cpu(host, **more):
    return {"kind": "CPU", "host": host, "cores": 1, **more}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := why_not():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add("head")
        cluster.add("second")
        yield cluster


@pytest.fixture(scope="module")
def lasting_driver(cluster):
    return cluster.program(cluster.hosts[0], DATAFLOW_PORTS=PORTS, DATAFLOW_PATIENCE="6")


@pytest.fixture
def driver(lasting_driver):
    yield lasting_driver
    lasting_driver("close")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_each_hosts_devices_are_listed(driver):
    listed = [x for x in driver("list_devices") if x["name"].endswith("CPU:0")]
    assert [(x["host"], x["name"]) for x in listed] == [
        ("head", "/job:worker/task:0/device:CPU:0"),
        ("second", "/job:worker/task:1/device:CPU:0"),
    ]
    assert "numpy" not in {x["driver"] for x in listed}


@pytest.mark.parametrize("transport", ["auto", "ray"])
def test_training_across_hosts_matches_one_device(cluster, driver, transport):
    options = {"deterministic": True} if transport == "ray" else {"logdir": f"{DISK}/four"}
    names = driver("open_session", 4, transport=transport, **options)
    assert names == [
        f"{host} task:{task}/device:CPU:{index}"
        for task, host in enumerate(["head", "second"])
        for index in range(2)
    ]
    assert driver.warnings == ""
    driver("train", 1)
    before = cluster.hosts[1].bytes_received()
    driver("train", 20)
    crossed = (cluster.hosts[1].bytes_received() - before) / 20
    driver("check_against_one_device")
    gradients = 2 * 8 * 4096 * 4
    assert gradients < crossed < 40 * gradients
    if "logdir" in options:
        driver("close")
        check_dashboard_of_four(cluster.hosts[0].disk / "four", gradients)


def check_dashboard_of_four(logdir, gradients):
    names = [f"task:{task}/CPU:{index}" for task in range(2) for index in range(2)]
    assert main(["report", str(logdir), "-o", str(logdir / "report.html")]) == 0
    with chromium() as browser, watched_page(browser) as page:
        page.goto((logdir / "report.html").as_uri())
        expect(page.get_by_role("heading", name="4 devices on 2 hosts")).to_be_visible()
        busy = [row[2] for row in rows(page.locator(".devices")) if row[0] == "Measured"]
        assert len(busy) == 4 and all(re.fullmatch(r"\d+%", x) for x in busy)
        tab(page, "Transfers")
        expect(page.locator("#collectives")).to_contain_text(f"across {', '.join(names[:3])} and")
        between = [
            x for x in rows(page.locator(".rows")) if (x[2][:6], x[3][:6]) == ("task:0", "task:1")
        ]
        assert sum(amount(x[5]) for x in between) >= 0.99 * gradients
        tab(page, "Timeline")
        page.get_by_label("Stretch the shorter").check()
        gaps = page.get_by_role("group", name=f"{names[2]}, Predicted").first.locator(".gap")
        expect(gaps.first).to_be_attached()
        tips = [x.hover(force=True) or page.get_by_role("tooltip").inner_text() for x in gaps.all()]
        assert any(re.search(r"It awaits .* from task:0/CPU", tip) for tip in tips)


def test_variables_reach_another_host_without_the_object_store(driver):
    driver("open_session", [cpu("head"), cpu("second")], deterministic=True)
    before = driver("object_store_bytes")
    driver("copy_large_variables")
    assert driver("object_store_bytes") - before < 1 << 20


def test_parameter_servers_across_hosts(driver):
    devices = [cpu(host, driver="numpy") for host in ("head", "second", "second", "second")]
    staleness = driver("train_with_servers", devices)
    assert min(staleness) == 0 and 0 < max(staleness) <= 4


def test_links_between_hosts_are_measured(driver):
    driver("open_session", 4)
    links = driver("links")
    assert [link["medium"] for link in links[0]] == [None, None, "from task 0", "from task 0"]
    assert [link["medium"] for link in links[2]] == ["from task 1", "from task 1", None, None]
    driver("open_session", 4, deterministic=True)
    assert driver("links")[0][2]["latency"] != links[0][2]["latency"]


def test_a_worker_killed_on_another_host_is_replaced_there(driver):
    driver("open_session", [cpu("second"), cpu("second"), cpu("head")], deterministic=True)
    rng = np.random.default_rng(0)
    # The first device leads, and hands out its host's shared memory.
    for victim, phase in [(0, "update"), (1, "update"), (0, PHASES[1]), (2, "agreement")]:
        driver("train", 1)
        driver("kill_in", victim, phase, rng.random())
        driver("train", 1)
        assert "has died. A new worker has taken over" in driver.warnings
    driver("check_against_one_device")


@pytest.mark.long
def test_two_jobs_never_take_one_core_and_a_killed_one_lets_go(cluster, driver):
    rival = cluster.program(cluster.hosts[1])
    assert rival("open_session", 2, deterministic=True) == [
        "second task:0/device:CPU:0",
        "head task:1/device:CPU:0",
    ]
    rival("train", 2)
    eventually(lambda: rival("free_cpus") == 0)
    with pytest.raises(RuntimeError, match=r"Unavailable.*head has:.*Other jobs hold core.*second"):
        driver("open_session", 1)
    rival("open_session", [cpu("head")], deterministic=True)
    driver("open_session", [cpu("head")], deterministic=True)
    head = cluster.hosts[0]
    pids = [str(program("devices")[0]["pid"]) for program in (rival, driver)]
    cores = [head.run("taskset", "-p", pid).stdout.split()[-1] for pid in pids]
    assert cores[0] != cores[1]

    rival.signal(signal.SIGKILL)
    eventually(lambda: head.run("kill", "-0", pids[0], check=False).returncode)
    driver("open_session", 4, deterministic=True)
    driver("close")
    eventually(lambda: driver("free_cpus") == 4)


def test_a_core_that_another_ray_program_holds_is_left_to_it(driver):
    eventually(lambda: driver("free_cpus") == 4)
    assert driver("cores_beside_other_work") == 1


def test_it_is_known_when_no_core_is_left_for_ray_data(driver):
    for count in 1, 2:
        driver("open_session", count, deterministic=True)
        assert driver("holds_every_core") == (count == 2)
        driver("close")
        eventually(lambda: driver("free_cpus") == 4)


def test_a_request_that_cannot_be_met_lists_what_there_is(driver):
    one_each = {"DATAFLOW_SIMULATED_GPUS": "1"}
    with pytest.raises(RuntimeError, match=r"3 asked for.*head has: \S+GPU:0.*second has: \S+GPU"):
        driver("open_session", 3, one_each)
    assert driver("open_session", None, one_each, deterministic=True) == [
        "head task:0/device:GPU:0",
        "second task:1/device:GPU:0",
    ]
    with pytest.raises(RuntimeError, match="no host 'third'"):
        driver("update_devices", ["/task:1/cpu:0", {"kind": "CPU", "host": "third"}])


def test_blocked_ports_give_a_warning_and_the_object_store(cluster, driver):
    driver("open_session", 4, deterministic=True)
    driver("train", 2)
    cluster.hosts[1].drop(f"tcp dport {PORTS}")
    try:
        driver("train", 2)
    finally:
        cluster.hosts[1].drop()
    assert "has broken" in driver.warnings
    assert "cannot reach each other directly" in driver.warnings
    driver("check_against_one_device")


@pytest.mark.long
def test_the_example_runs_and_resumes(cluster):
    def run(steps):
        words = "examples/cluster_training.py", "--address", cluster.address, "--steps", steps
        done = cluster.hosts[0].run(sys.executable, *words, "--output", f"{DISK}/run")
        assert done.stderr == ""
        return done.stdout

    assert re.search(r"on head: .*\n.* on second: .*\nstep 100: loss 0\.", run("100"))
    assert re.search(r"Resumed from .*-100.*\nstep 101: loss 0\.", run("101"))


def test_a_machine_outside_the_cluster_is_told_to_submit_a_job(cluster):
    laptop = cluster.plug_in("laptop")
    for address, fault in ((cluster.address, "no Ray node"), ("ray://10.77.0.1:10001", "Client")):
        words = sys.executable, "-m", "workers.cli", "devices", "--address", address
        said = laptop.run(*words, check=False).stderr
        assert fault in said and "ray job submit" in said and said.count("\n") == 1


@pytest.mark.long
def test_a_containers_small_shared_memory_does_no_harm(cluster):
    container = cluster.plug_in("container")
    container.run("mount", "-o", "remount,size=4m", "/dev/shm")
    script = (
        "import dataflow as df, numpy as np\n"
        "x, ones = df.placeholder(df.float32, [None]), np.ones(1 << 22, 'f')\n"
        "for transport in 'auto', 'ray':\n"
        "    with df.Session(transport=transport, deterministic=True) as session:\n"
        "        print(session.run(x, {x: ones}).sum() == ones.size)\n"
    )
    assert container.run(sys.executable, "-c", script).stdout == "True\nTrue\n"


@pytest.mark.long
def test_a_program_with_a_ray_of_its_own_keeps_it(cluster):
    script = (
        "import ray, dataflow as df\n"
        "ray.init(address='local', include_dashboard=False, num_cpus=2, logging_level='ERROR')\n"
        "one = df.LogicalDevice('CPU', driver='numpy')\n"
        "with df.Session(devices=[one], deterministic=True) as session:\n"
        "    print(session.run(df.Variable(1.0) + 1), ray.get(ray.remote(lambda: 3).remote()))\n"
    )
    assert cluster.plug_in("own").run(sys.executable, "-c", script).stdout == "2.0 3\n"


def test_a_host_is_killed_and_another_joins_and_is_cut_off(cluster, driver):
    # A new host has no cache, so it would test each of its drivers and build every kernel.
    doomed = cluster.add("doomed", **NO_OPENCL)
    devices = [cpu("doomed"), cpu("head"), cpu("second")]
    driver("open_session", devices, deterministic=True)
    driver("open_without_replicas", [x | {"driver": "numpy"} for x in devices])
    driver("open_pytorch", [x | {"driver": "numpy"} for x in devices])
    driver("train", 2)
    driver.start("train_until_devices_change")
    time.sleep(0.2)
    doomed.kill()
    assert driver.result() == ["head", "second"]
    assert "goes on without /job:worker/task:2/device:CPU:0 on doomed" in driver.warnings
    for finish in "finish_without_replicas", "finish_pytorch":
        driver(finish)
        assert driver.warnings.count("doomed. Its variables come from a snapshot and 3 runs") == 2

    late = cluster.add("late", **NO_OPENCL)
    assert driver("update_devices", 3) == ["head", "second", "late"]
    assert "works on late, so its devices use NumPy" in driver.warnings
    driver("train", 2)
    driver.start("train_until_devices_change")
    time.sleep(0.2)
    late.drop("")
    assert driver.result() == ["head", "second"]
    assert "on a host that does not answer" in driver.warnings
    late.kill()
    driver("check_against_one_device")


def test_a_host_with_another_version_is_named(cluster, driver):
    old = cluster.plug_in("old", PYTHONPATH=f"{DISK}/site")
    record = old.disk / "site/dataflow_cl-0.0.1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: dataflow-cl\nVersion: 0.0.1\n")
    old.start_ray(f"--address={cluster.address}")
    with pytest.raises(RuntimeError, match=r"old cannot be used: it has dataflow-cl 0\.0\.1"):
        driver("open_session", [cpu("old")])
    assert "old" not in {x["host"] for x in driver("list_devices")}
    assert "old cannot be used" in driver.warnings
    old.kill()
