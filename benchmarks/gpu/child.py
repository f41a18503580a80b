"""Calls functions in another process, so that a crash or a hang in a driver costs one result.

The process reads one call a line and answers it. It is replaced after any fault, since a driver may
be unusable once a kernel has failed.
"""

from __future__ import annotations

import faulthandler
import json
import os
import pkgutil
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from benchmarks.gpu.report import Status
from dataflow.errors import DataflowError

ROOT = Path(__file__).parents[2]
# A process that is stuck in a driver may never die, and is then left behind.
_DYING_SECONDS = 2


class Fault(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Child:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._process: subprocess.Popen[str] | None = None

    def call(self, seconds: float, function: str, *arguments: object) -> Any:
        """`function` is "module:name". Its arguments and its result travel as JSON."""
        process = self._process or self._start()
        with suppress(BrokenPipeError):
            print(json.dumps([function, arguments]), file=process.stdin, flush=True)
        try:
            line = self._answers.get(timeout=seconds)
        except queue.Empty:
            self.close()
            raise Fault(Status.HUNG, f"no answer in {seconds:.0f} s") from None
        answer = json.loads(line or "{}")
        if "value" in answer:
            return answer["value"]
        self.close()
        if "error" in answer:
            raise Fault(Status.FAILED, answer["error"])
        raise Fault(Status.CRASHED, f"its process ended with status {process.returncode}")

    def close(self) -> None:
        """Kills it, and whatever it has started: a driver's own clean-up could hang."""
        process, self._process = self._process, None
        if process is None:
            return
        with suppress(psutil.Error):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    descendant.kill()
        process.kill()
        with suppress(BrokenPipeError):
            process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_DYING_SECONDS)

    def _start(self) -> subprocess.Popen[str]:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", __spec__.name]
        self._process = subprocess.Popen(command, cwd=ROOT, env=self._environment, **pipes)
        self._answers: queue.Queue[str] = queue.Queue()
        arguments = self._process.stdout, self._answers
        threading.Thread(target=_forward, args=arguments, daemon=True).start()
        return self._process


def _forward(lines: IO[str], answers: queue.Queue[str]) -> None:
    """An empty answer says that the process has ended."""
    with lines:
        for line in lines:
            if line.endswith("\n"):
                answers.put(line)
    answers.put("")


def _serve() -> None:
    faulthandler.enable()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a driver prints is not an answer.
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            answer = json.dumps({"value": pkgutil.resolve_name(function)(*arguments)})
        except Exception as error:
            if not isinstance(error, DataflowError):
                traceback.print_exc()
            answer = json.dumps({"error": f"{type(error).__name__}: {error}"})
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    _serve()
