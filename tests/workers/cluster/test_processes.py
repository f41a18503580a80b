"""Whole programs, each with a private Ray of its own: what they touch and what they leave."""

import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

ENVIRONMENT = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")}

TRAINING = """
import threading
import dataflow as df

step = df.assign_add(df.Variable(0.0), 1.0)
opened = []
# The thread that starts Ray ends, and Ray must not end with it.
strategy = df.distribute.MirroredStrategy()
thread = threading.Thread(target=lambda: opened.append(df.Session(devices=2, strategy=strategy)))
thread.start()
thread.join()
print(opened[0].run(step), flush=True)
while True:
    opened[0].run(step)
"""

# Ray reads its settings as it is imported, so importing it first is the harder case.
QUIET = """
import os, ray
import dataflow as df

print(df.Session().run(df.Variable(1.0) + 1))
print(*map(os.environ.get, ["RAY_worker_niceness", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]))
print(os.path.dirname(ray._private.worker._global_node.get_temp_dir_path()))
"""

# Raises the loopback interface of a new network namespace, then runs its arguments.
WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def no_network():
    """What precedes a command so that, where the system allows, a failure of it reaches nobody."""
    isolated = ["unshare", "-rn", sys.executable, "-c", WITH_LOOPBACK]
    is_allowed = subprocess.run([*isolated, "true"], capture_output=True).returncode == 0
    return isolated if is_allowed else []


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("how", "arguments"), [("Ctrl-C", ["-c", TRAINING]), ("kill", ["-"])], ids=["Ctrl-C", "kill"]
)
def test_an_ended_driver_leaves_nothing_behind(how, arguments):
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=ENVIRONMENT,
        start_new_session=True,
    ) as driver:
        family = []
        try:
            driver.stdin.write(TRAINING)
            driver.stdin.close()
            assert driver.stdout.readline() == "1.0\n", driver.stderr.read()
            family = psutil.Process(driver.pid).children(recursive=True)
            mapped = {x.path for p in family if alive(p) for x in p.memory_maps()}
            assert any("memfd:dataflow" in path for path in mapped)
            if how == "Ctrl-C":
                os.killpg(driver.pid, signal.SIGINT)
            else:
                driver.kill()
            driver.wait(60)
            deadline = time.monotonic() + 20
            while any(map(alive, family)) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert [process for process in family if alive(process)] == []
            assert [x for x in mapped if x.startswith("/dev/shm") and os.path.exists(x)] == []
            if how == "Ctrl-C":
                assert driver.stderr.read().endswith("KeyboardInterrupt\n")
        finally:
            driver.kill()
            for process in filter(alive, family):
                process.kill()


@pytest.mark.skipif(
    not shutil.which("strace") and not os.environ.get("CI"), reason="strace is not installed"
)
def test_a_default_session_is_quiet_and_stays_on_loopback(tmp_path):
    """Its script has no `__main__` guard, and lies in an awkward folder beside a `workers.py`."""
    trace, folder = tmp_path / "trace", tmp_path / "my prøject" / ("long " * 20)
    folder.mkdir(parents=True)
    (script := folder / "main.py").write_text(QUIET)
    (folder / "workers.py").write_text("raise SystemExit('the working folder hid the package')")
    command = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto,sendmmsg"]
    command += ["-s", "0", "-o", str(trace), sys.executable, str(script)]
    command = no_network() + command
    environment = ENVIRONMENT | {"TMPDIR": str(folder), "RAY_worker_niceness": "3"}
    # On a busy machine, a slow start must not be remarked on.
    environment["DATAFLOW_PATIENCE"] = "600"
    done = subprocess.run(
        command, env=environment, cwd=folder, capture_output=True, text=True, timeout=240
    )
    assert (done.returncode, done.stderr) == (0, "")
    result, settings, rays_folder = done.stdout.splitlines()
    assert (result, settings) == ("2.0", "3 None") and not os.path.exists(rays_folder)

    found = re.findall(r'inet_addr\("(.*?)"\)|inet_pton\(AF_INET6, "(.*?)"', trace.read_text())
    addresses = {ipaddress.ip_address((v4 or v6).removeprefix("::ffff:")) for v4, v6 in found}
    assert addresses and [x for x in addresses if not x.is_loopback] == []


def test_a_cluster_that_does_not_answer_is_one_line_of_error():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        command = [sys.executable, "-m", "workers.cli", "devices", "--address", address]
        done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert re.fullmatch(f"dataflow: Could not join Ray at {address}: .*refused\n", done.stderr)
