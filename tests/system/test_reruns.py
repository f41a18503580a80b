"""A program that is run again plans, writes and compiles nothing, and damage costs a rebuild."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from workers.support.disk_cache import cache_folder

PROGRAM = """
import json
from collections import Counter

import dataflow as df
from tests.placement.models import Deep
from workers.backends.compiler import Compiler
from workers.codegen.functions import Functions
from workers.planning import stored_plans
from workers.session import LocalSession
from workers.support import result_cache

# Source files may be edited while the tests run.
result_cache._CLOCK_ERROR = float("inf")
calls = Counter()
for owner, name in (stored_plans, "make_plan"), (Functions, "_written"), (Compiler, "_compile"):
    def counted(*given, name=name, function=getattr(owner, name), **named):
        calls[name] += 1
        return function(*given, **named)
    setattr(owner, name, counted)

model = Deep(8, 10)
with LocalSession(devices=2, strategy=df.distribute.MirroredStrategy()) as session:
    # The first size has a plan of its own, and the others share one.
    losses = [float(session.run(model.step, model.feeds(x))[0]) for x in (8, 12, 14)]
print(json.dumps([losses, sorted(calls)]))
"""


def test_a_second_process_plans_writes_and_compiles_nothing(tmp_path, local_session):
    local_session().run([])
    for name in ("drivers", "self-tests", "templates"):
        if (cache_folder() / name).exists():
            shutil.copytree(cache_folder() / name, tmp_path / name)

    def run(seed):
        variables = {"DATAFLOW_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": str(seed)}
        command, root = [sys.executable, "-c", PROGRAM], Path(__file__).parents[2]
        return json.loads(subprocess.check_output(command, cwd=root, env=os.environ | variables))

    losses, work = run(1)
    assert work == ["_compile", "_written", "make_plan"]
    assert run(2) == [losses, []]
    for folder in ("plans", "generated"):
        for file in (tmp_path / folder / "programs").iterdir():
            file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert run(3) == [losses, ["_written", "make_plan"]]
