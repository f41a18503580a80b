"""Shared fixtures.

There are three ways to run something, from the cheapest:

- `workers.driver.launch.on_backends([NumpyBackend(), ...])` gives what a `Runner` needs to run a
  Schedule on backends of the test's own making. See `tests/workers/schedules.py`.
- `local_session(devices=2, ...)`, or `workers.session.LocalSession`, is a whole Session with the
  same planner, executor and shared memory, but with threads for workers. It starts no Ray.
- `df.Session` uses Ray actors. All the tests share one private Ray, which the first one starts.
  No test calls `ray.init` outside a network namespace.
"""

import os
import signal
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest
import threadpoolctl

import dataflow as df
from dataflow.support import progress
from workers.devices import libraries
from workers.support import result_cache

# Tests that use OpenCL in this process need to see a driver that pip installed.
libraries.expose()
# Several processes run the tests, and idle BLAS threads spin on the cores that the others need.
threadpoolctl.threadpool_limits(1)
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A shell's background job ignores Ctrl-C, and so would the processes that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def graph():
    with df.Graph().as_default() as graph:
        yield graph


@pytest.fixture(autouse=True)
def _no_stored_results(request, monkeypatch):
    """A test may patch the code, so this process neither finds nor leaves plans and source."""
    if "stored_results" not in request.fixturenames:
        monkeypatch.setattr(result_cache, "_code_digest", bytes)


@pytest.fixture(autouse=True)
def _no_open_stage(monkeypatch):
    """A stage that a test interrupted stays open until its traceback has been collected."""
    monkeypatch.setattr(progress, "_wait", progress._Wait())


@pytest.fixture
def stored_results(tmp_path, monkeypatch):
    """An empty cache folder, in which plans and generated source are kept."""
    monkeypatch.setattr(result_cache, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(result_cache, "_code_digest", lambda: b"this release")
    return tmp_path / "cache"


@pytest.fixture
def local_session():
    """Opens Sessions on threads, and closes them after the test."""
    from workers.session import LocalSession

    opened = []

    def open_session(**arguments):
        opened.append(LocalSession(**arguments))
        return opened[-1]

    yield open_session
    for session in opened:
        session.close()


@pytest.fixture
def simulated_gpus(monkeypatch):
    """Presents the CPU's driver as that many GPUs to the Sessions opened afterwards."""
    return lambda count: monkeypatch.setenv("DATAFLOW_SIMULATED_GPUS", str(count))


@pytest.fixture
def rusticl():
    """An environment whose only driver is Mesa's, with its software device presented as a GPU.

    Its queues are really asynchronous, and it has no float64. `.ci/run` unpacks it.
    """
    pattern = "usr/lib*/**/libRusticlOpenCL.so.1"
    library = next(Path(sys.prefix, "mesa").glob(pattern), None) or find_library("RusticlOpenCL")
    if not library and "CI" not in os.environ:
        pytest.skip("Mesa's rusticl is not installed.")
    assert library, "Mesa's rusticl is not installed."
    inherited = {k: v for k, v in os.environ.items() if k != "OCL_ICD_FILENAMES"}
    own = {"RUSTICL_ENABLE": "llvmpipe", "RUSTICL_DEVICE_TYPE": "gpu"}
    return inherited | own | {"OCL_ICD_VENDORS": str(library)}
