"""Calls a function in a process that has loaded one OpenCL driver, which may crash or hang it."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.devices import libraries

# A driver may print lines of its own.
_MARK = "dataflow-cl: "
_START = f"""
import faulthandler, json, sys
root, target, seconds, *arguments = sys.argv[1:]
# Unlike a timer of Python's, this ends the process even while the driver holds Python's lock.
faulthandler.dump_traceback_later(float(seconds), exit=True)
if root not in sys.path:
    sys.path.insert(0, root)
from dataflow.api.upper_layers import load
for item in load(target)(*arguments):
    print("\\n{_MARK}" + json.dumps(item), flush=True)
    faulthandler.dump_traceback_later(float(seconds), exit=True)
print("\\n{_MARK}null", flush=True)
"""
# The longest that the function may take over one item.
ITEM_SECONDS = 60.0
# For a process that cannot even end, as when it is stuck in the kernel's half of a driver.
TOTAL_SECONDS = 240.0


@dataclass(frozen=True)
class Transcript:
    items: list[Any]
    # How the process ended, if the function had not.
    fault: str = ""


def iterate(
    library: str, target: str, *arguments: str, settings: Mapping[str, str] | None = None
) -> Transcript:
    """All that the generator "module:name" yields. Of our own variables it sees only `settings`."""
    environment = dict(os.environ)
    for name in "DATAFLOW_DISABLE", "DATAFLOW_DEBUG", "DATAFLOW_SCHEDULE":
        environment.pop(name, None)
    environment.update(settings or {})
    libraries.select(library, environment)
    root = str(Path(__file__).parents[2])
    command = [sys.executable, "-P", "-c", _START, root, target, str(ITEM_SECONDS), *arguments]
    # Reading a pipe would wait for whatever the driver has started.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(TOTAL_SECONDS)
        finally:
            status = process.poll()
            process.kill()
        output.seek(0)
        errors.seek(0)
        printed, said = (x.read().decode(errors="replace").splitlines() for x in (output, errors))
    if status == -signal.SIGINT:
        # A terminal sends Ctrl-C to this process too, which says nothing of the driver.
        raise KeyboardInterrupt
    items = [json.loads(line.removeprefix(_MARK)) for line in printed if line.startswith(_MARK)]
    if items[-1:] == [None]:
        return Transcript(items[:-1])
    if status is None or any(line.startswith("Timeout (") for line in said):
        return Transcript(items, f"it gave no answer in {ITEM_SECONDS:g} seconds")
    last = "".join(f": {line[:300]}" for line in list(filter(str.strip, said))[-1:])
    return Transcript(items, f"it ended the process with status {status}{last}")
