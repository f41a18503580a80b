"""Runs one of a private Ray's agents, and stays if that dies. It is run as a script.

A raylet that loses a child of this kind kills its workers, though a Session needs neither agent.
"""

import os
import subprocess
import sys
import time

if __name__ == "__main__":
    raylet = os.getppid()
    subprocess.call(sys.argv[1:])
    while os.getppid() == raylet:
        time.sleep(1)
