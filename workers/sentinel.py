"""Ends the processes that it is given, once its standard input closes. It is run as a script.

When a driver is killed, Linux ends its private Ray. But Ray's agents then spend a minute trying to
report that to a server that has gone.
"""

import sys
from contextlib import suppress

import psutil

if __name__ == "__main__":
    watched = []
    for pid in sys.argv[1:]:
        with suppress(psutil.Error):
            watched.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in watched:
        # psutil refuses if the number now belongs to another process.
        with suppress(psutil.Error):
            process.kill()
