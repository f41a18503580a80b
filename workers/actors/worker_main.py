"""What a private Ray runs to start each of its workers. It is run as a script.

A worker exits within a second of the process that RAY_RAYLET_PID names, which the raylet sets to
its own. These workers hold the script's variables, so they name the script.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    os.environ["DF_RAYLET_PID"] = os.environ["RAY_RAYLET_PID"]
    os.environ["RAY_RAYLET_PID"] = os.environ["DF_SCRIPT_PID"]
    # The modules beside this one must not hide a user's.
    if not sys.flags.safe_path:
        del sys.path[0]
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__", alter_sys=True)
