"""Runs one of a private Ray's agents, for as long as the raylet lives. It is run as a script.

A raylet that loses a child of this kind kills its workers, though a Session needs neither agent.
"""

import os
import subprocess
import sys
import time

if __name__ == "__main__":
    raylet = os.getppid()
    # Should the agent be left behind, it must give up on the gcs_server as it usually does.
    del os.environ["RAY_gcs_rpc_server_reconnect_timeout_s"]  # noqa: SIM112
    agent = subprocess.Popen(sys.argv[1:])
    # The first process of all takes in an orphan, which this may have been from the start.
    while os.getppid() == raylet != 1:
        agent.poll()
        time.sleep(0.5)
    agent.kill()
