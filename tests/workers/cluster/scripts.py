"""Runs whole programs, each with a private Ray of its own."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import os, signal, sys, threading, time, warnings
import numpy as np, psutil
import dataflow as df

def opened(count=1, **arguments):
    devices = [df.LogicalDevice("CPU", driver="numpy")] * count
    return df.Session(devices=devices, deterministic=True, **arguments)

def own(*words):
    'The processes of the Ray that this script started, by a word of their commands.'
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            command = [os.path.basename(x).strip() for x in process.cmdline()[:3]]
            found += [process] * any(word in command for word in words)
        except psutil.Error:
            pass
    return found
"""


def run(source, *arguments, before=(), status=0, **environment):
    """Gives the lines that it printed, and its standard error. `before` precedes the command."""
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")}
    done = subprocess.run(
        [*before, sys.executable, "-c", PRELUDE + textwrap.dedent(source), *map(str, arguments)],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout.splitlines(), done.stderr


def at_startup(folder, source):
    """The environment in which every Python process runs this first, Ray's own too."""
    (folder / "sitecustomize.py").write_text(textwrap.dedent(source))
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}
