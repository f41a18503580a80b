"""Clears up after a private Ray, once its standard input closes. It is run as a script.

Its arguments are a folder to remove, which may be an empty text, and processes to end. When a
driver is killed, Linux ends its Ray. But Ray's agents then spend a minute trying to report that to
a server that has gone.
"""

import shutil
import sys
from contextlib import suppress

import psutil

if __name__ == "__main__":
    folder, *pids = sys.argv[1:]
    watched = []
    for pid in pids:
        with suppress(psutil.Error):
            watched.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in watched:
        # psutil refuses if the number now belongs to another process.
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(watched, timeout=2)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
