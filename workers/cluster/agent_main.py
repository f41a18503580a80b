"""Stands in for one of a private Ray's agents, as long as the raylet lives. It is run as a script.

A Session needs neither agent, but a raylet must have both, and kills its workers if it loses one.
Given a file and an agent's command, this writes a port's number to the file, and starts the real
agent when that port is first called. The raylet calls again until it has an answer.
"""

import os
import select
import socket
import sys
import time

_TICK_SECONDS = 0.5


def _has_parent(raylet: int) -> bool:
    # The first process of all takes in an orphan, which this may have been from the start.
    return os.getppid() == raylet != 1


def _serve_on_demand(raylet: int, port_file: str, *command: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with open(f"{port_file}.new", "w") as file:
            file.write(str(port))
        os.replace(file.name, port_file)
        while not select.select([listener], [], [], _TICK_SECONDS)[0]:
            if not _has_parent(raylet):
                return
    import subprocess

    # Should the agent be left behind, it must give up on the gcs_server as it usually does.
    del os.environ["RAY_gcs_rpc_server_reconnect_timeout_s"]  # noqa: SIM112
    agent = subprocess.Popen([*command, str(port)])
    while _has_parent(raylet):
        agent.poll()
        time.sleep(_TICK_SECONDS)
    agent.kill()


if __name__ == "__main__":
    parent = os.getppid()
    if sys.argv[1:]:
        _serve_on_demand(parent, *sys.argv[1:])
    while _has_parent(parent):
        time.sleep(_TICK_SECONDS)
