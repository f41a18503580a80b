"""Users' functions in a worker."""

import os
import sys
import types

import cloudpickle
import pytest

from dataflow.errors import NotFoundError
from workers.cluster.actor import ActorWorker
from workers.runtime.functions import Functions


def test_a_function_of_a_module_that_the_worker_lacks_is_named(monkeypatch):
    module = types.ModuleType("only_in_the_driver")
    exec("def double(x): return 2 * x", vars(module))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        shipped = cloudpickle.dumps(module.double)
    with pytest.raises(NotFoundError, match=r"'twice'.*only_in_the_driver.*each host"):
        Functions().call("twice", shipped, [1])


def test_a_function_that_exits_ends_its_call_and_not_the_worker():
    worker = ActorWorker(types.SimpleNamespace(library=None), ())
    worker._worker_sessions[0] = types.SimpleNamespace(call_function=Functions().call)
    error = worker.call(0, "call_function", "leave", sys.exit, [3]).error
    assert (type(error), error.code) == (SystemExit, 3) and str(os.getpid()) in error.__notes__[0]
