"""Keras has one backend for each process, and other tests use it on TensorFlow."""

import os
import subprocess
import sys
from pathlib import Path


def test_keras_on_its_torch_backend():
    cases = Path(__file__).with_name("keras_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", str(cases)]
    environment = {**os.environ, "KERAS_BACKEND": "torch"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
