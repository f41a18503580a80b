"""A real Ray cluster on one machine, which can reach nothing outside itself.

Each host has its own network, processes, name, home and /dev/shm, and is joined to the head's
bridge by a veth pair. No host has a default route, and the machine's own network is not touched.
A host ends when its first process does, and that one ends with the process that made it.
"""

import json
import os
import secrets
import select
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PORT = 6379
# Where a host sees the folder that stands for its own disk.
DISK = "/var/tmp"
_UNSHARE = ["unshare", "-n", "-m", "-p", "-u", "-f", "--mount-proc", "--kill-child"]


def why_not():
    """The reason that this machine cannot build a cluster, if there is one."""
    if missing := [x for x in ("unshare", "nsenter", "ip", "nft") if not shutil.which(x)]:
        return f"cluster tests need {', '.join(missing)} (util-linux, iproute2, nftables)"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return "cluster tests need the privilege to make namespaces: run them as root"
    return None


def _end(processes):
    """A raylet that is asked first takes its node off the cluster's list."""
    for stop in psutil.Process.terminate, psutil.Process.kill:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                stop(process)
        _, processes = psutil.wait_procs(processes, 10)


class Host:
    def __init__(self, cluster, name, number, environment):
        self.cluster, self.name, self.address = cluster, name, f"10.77.0.{number}"
        self.disk = cluster.folder / name
        self.disk.mkdir()
        # This file stops Ray from asking cloud metadata addresses where it is.
        (self.disk / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "XDG_"))}
        self.environment = inherited | {
            **dict.fromkeys(["HOME", "RAY_TMPDIR", "TMPDIR"], DISK),
            "DATAFLOW_CACHE_DIR": f"{DISK}/cache",
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray lowers its workers' priority, and other work on the machine then starves them.
            "RAY_worker_niceness": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": cluster.token,
            **environment,
        }
        setup = (
            f'hostname "$0" && mount --bind "$1" {DISK} && mount -t tmpfs none /dev/shm && '
            "ip link set lo up && echo up && cat; true"
        )
        self._keeper = subprocess.Popen(
            [*_UNSHARE, "bash", "-c", setup, name, str(self.disk)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline() == b"up\n"
        (first,) = psutil.Process(self._keeper.pid).children()
        self.pid = str(first.pid)

    def command(self, *words):
        return ["nsenter", "-t", self.pid, "-n", "-m", "-p", "-u", f"--wd={ROOT}", *words]

    def run(self, *words, input=None, check=True):
        done = subprocess.run(
            self.command(*words),
            env=self.environment,
            input=input,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def start_ray(self, *options):
        assert self.run("ip", "route", "show", "default").stdout == ""
        words = [sys.executable, "-m", "ray.scripts.scripts", "start", *options]
        words += [f"--node-ip-address={self.address}", f"--object-store-memory={300 << 20}"]
        # Ray gives its agent a fixed 15 seconds to start, which a busy machine can exceed.
        for _ in range(2):
            before = self._processes()
            with open(self.disk / "start.log", "w+") as log:
                code = subprocess.call(
                    self.command(*words), env=self.environment, stdout=log, stderr=log, timeout=180
                )
                log.seek(0)
                said = log.read()
            if not code or "timed out during startup" not in said:
                break
            # What it did start would hold the ports, and a head's would count as a running cluster.
            _end(self._processes() - before)
            shutil.rmtree(self.disk / "ray", ignore_errors=True)
        assert code == 0, said

    def _processes(self):
        """Those that commands have left behind, which the host's first process has adopted."""
        return set(psutil.Process(int(self.pid)).children(recursive=True))

    def drop(self, *matches):
        """From now on, drop the incoming packets that any of these nftables matches fits."""
        rules = "".join(f'iif "eth0" {match} drop;' for match in matches)
        table = f"table inet cut {{ chain in {{ type filter hook input priority 0; {rules} }}; }}"
        self.run("nft", "-f", "-", input=f"flush ruleset\n{table}\n")

    def bytes_received(self):
        (link,) = json.loads(self.run("ip", "-j", "-s", "link", "show", "eth0").stdout)
        return link["stats64"]["rx"]["bytes"]

    def kill(self):
        """The first process ends with its input, and Linux then kills all the others at once."""
        if self._keeper.poll() is None:
            self._keeper.communicate(timeout=60)


class Cluster:
    def __init__(self, folder):
        self.folder, self.token = folder, secrets.token_hex(32)
        self.hosts, self._programs = [], []

    @property
    def address(self):
        return f"{self.hosts[0].address}:{PORT}"

    def plug_in(self, name, **environment):
        """A machine on the cluster's network, with no Ray yet."""
        host = Host(self, name, len(self.hosts) + 1, environment)
        self.hosts.append(host)
        head = self.hosts[0]
        if host is head:
            head.run("ip", "link", "add", "name", "eth0", "type", "bridge")
            # A bridge otherwise takes the address of a port, which may be unplugged.
            head.run("ip", "link", "set", "eth0", "address", "02:00:00:00:00:01")
        else:
            port = f"port{len(self.hosts)}"
            ends = ["name", "eth0", "netns", host.pid, "type", "veth"]
            ends += ["peer", "name", port, "netns", head.pid]
            subprocess.run(["unshare", "-n", "ip", "link", "add", *ends], check=True)
            head.run("ip", "link", "set", port, "master", "eth0", "up")
        host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
        host.run("ip", "link", "set", "eth0", "up")
        return host

    def add(self, name, *options, **environment):
        host = self.plug_in(name, **environment)
        if host is self.hosts[0]:
            options = "--head", f"--port={PORT}", "--include-dashboard=false", *options
        else:
            options = f"--address={self.address}", *options
        host.start_ray("--num-cpus=2", *options)
        return host

    def program(self, host, **environment):
        self._programs.append(Program(host, {"RAY_ADDRESS": self.address, **environment}))
        return self._programs[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in reversed(self.hosts):
            host.kill()
        for program in self._programs:
            program.process.kill()
            program.process.communicate()


class Program:
    """A user's Python process on a host. It calls the functions of `driver.py` as it is told."""

    def __init__(self, host, environment):
        self.process = subprocess.Popen(
            host.command(sys.executable, "-m", "tests.cluster.driver"),
            env=host.environment | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, function, *arguments, **named):
        self.start(function, *arguments, **named)
        return self.result()

    def start(self, function, *arguments, **named):
        print(json.dumps([function, arguments, named]), file=self.process.stdin, flush=True)

    def result(self, seconds=180):
        """Raises RuntimeError with the error's text. `warnings` then holds the call's warnings."""
        assert select.select([self.process.stdout], [], [], seconds)[0], "the driver hangs"
        value, error, self.warnings = json.loads(self.process.stdout.readline())
        if error:
            raise RuntimeError(error)
        return value

    def signal(self, number):
        (python,) = psutil.Process(self.process.pid).children()
        python.send_signal(number)
