"""Clears up after a private Ray, once its standard input closes. It is run as a script.

Its argument is a folder to remove, which may be an empty text, and each line of its input is the
number of a process to end. When a driver is killed, Linux ends its Ray. But Ray's agents then spend
a minute trying to report that to a server that has gone, and a stopped worker never notices.
"""

import shutil
import signal
import sys
from contextlib import suppress

import psutil

if __name__ == "__main__":
    # Windows sends Ctrl-C to every process of a console, and Slurm SIGTERM to all of a job's.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    watched = []
    for pid in sys.stdin:
        with suppress(psutil.Error):
            watched.append(psutil.Process(int(pid)))
    for process in watched:
        # psutil refuses if the number now belongs to another process.
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(watched, timeout=2)
    if folder := sys.argv[1]:
        shutil.rmtree(folder, ignore_errors=True)
