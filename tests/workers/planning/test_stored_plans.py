"""A plan is found on disk by all that it was made from, and by nothing less."""

import os
import pickle
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from placement import advice
from placement.pipeline import Options, make_plan
from placement.schedule.schedule import Home
from tests.placement.made_up import cpus
from tests.placement.models import Deep
from workers.planning import stored_plans
from workers.planning.stored_plans import StoredPlans
from workers.support import result_cache
from workers.support.disk_cache import DiskCache, Entry

pytestmark = pytest.mark.usefixtures("stored_results")
NUMPY = df.LogicalDevice("CPU", driver="numpy")
STRATEGIES = {
    "placed": lambda: None,
    "mirrored": df.distribute.MirroredStrategy,
    "shares": lambda: df.distribute.MirroredStrategy(shares="auto"),
    "sharded": lambda: df.distribute.MirroredStrategy(shard_optimizer=True, microbatches=2),
    "pipelined": df.distribute.PipelineStrategy,
    "servers": df.distribute.ParameterServerStrategy,
    "asynchronous": lambda: df.distribute.ParameterServerStrategy(synchronous=False),
    "auto": df.distribute.AutoStrategy,
}


@pytest.fixture
def made(monkeypatch):
    """The plans that were not found."""
    plans = []

    def noting(*arguments):
        plans.append(make_plan(*arguments))
        return plans[-1]

    monkeypatch.setattr(stored_plans, "make_plan", noting)
    return plans


def planned(topology=None, batch=8, scale=2.0, **options):
    """In a new graph, as another process would."""
    with df.Graph().as_default() as graph:
        model = Deep(8, 6)
        fetches = [model.step, model.loss * scale]
        computation = Request(graph, fetches, model.feeds(batch)).lower()
    return StoredPlans().plan(computation, topology or cpus(2), Options(**options))


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
def test_a_stored_plan_runs_and_explains_as_it_did(local_session, made, strategy):
    seen = []
    for _ in range(2):
        with df.Graph().as_default():
            model = Deep(8, 6)
            session = local_session(devices=[NUMPY] * 2, strategy=strategy(), deterministic=True)
            plan = session.plan(model.step, model.feeds())
            loss, _ = session.run(model.step, model.feeds())
            seen.append((loss, plan.explain(model.loss), plan.to_json()))
    assert len(made) == 1
    assert seen[0] == seen[1]


def test_a_stored_plan_for_symbolic_sizes_keeps_its_guards(local_session, made):
    counts, losses = [], []
    for _ in range(2):
        with df.Graph().as_default():
            model = Deep(8, 6)
            session = local_session(devices=[NUMPY] * 3, strategy=df.distribute.MirroredStrategy())
            losses.append([session.run(model.step, model.feeds(x))[0] for x in (8, 12, 13, 2, 1)])
            entries = session._device_set.plans._entries.values()
            ranges = [x.size_range for x in entries if x.size_range]
            counts.append((len(made), [[x.holds((n,)) for n in range(2, 20)] for x in ranges]))
    assert ranges
    assert counts[0] == counts[1]
    assert losses[0] == losses[1]


def test_advice_is_given_again_with_no_second_plan(made, monkeypatch):
    def advised():
        with df.Graph().as_default() as graph:
            model = Deep(256, 6)
            computation = Request(graph, model.step, model.feeds(8192)).lower()
        stored = StoredPlans()
        return advice.advice(stored.plan(computation, cpus(2), Options()), Options(), stored.advice)

    first = advised()
    monkeypatch.delattr(advice, "make_plan")
    assert "MirroredStrategy" in first
    assert (advised(), len(made)) == (first, 1)


def test_whatever_a_plan_depends_on_gives_another(made, monkeypatch):
    slower = replace(cpus(2).devices[1], rates=cpus(2).devices[1].rates.times(0.5))
    home = Home(df.zeros([8, 8])._type, (1,))
    changes = [
        {},
        {"batch": 9},
        {"scale": 3.0},
        {"topology": cpus(3)},
        {"topology": replace(cpus(2), devices=(cpus(2).devices[0], slower))},
        {"deterministic": True},
        {"allow_soft_placement": True},
        {"homes": {"w": home}},
        {"homes": {"w": home}, "settled": frozenset({"w"})},
        {"strategy": df.distribute.MirroredStrategy()},
        {"strategy": df.distribute.MirroredStrategy(shares=[1, 3])},
    ]
    for _ in range(2):
        for change in changes:
            planned(**change)
        assert len(made) == len(changes)
    monkeypatch.setenv("DATAFLOW_DISABLE", "fusion")
    planned()
    monkeypatch.setattr(result_cache, "_code_digest", lambda: b"the next release")
    planned()
    assert len(made) == len(changes) + 2


def test_an_error_names_the_line_that_the_op_is_on_today(local_session, made):
    script = "picked = df.gather(model.weights[0], rows)"
    for blank_lines in (0, 0, 3):
        with df.Graph().as_default():
            model, rows = Deep(8, 6), df.placeholder(df.int32, [1])
            names = {"df": df, "model": model, "rows": rows}
            exec(compile("\n" * blank_lines + script, "train.py", "exec"), names)
            session = local_session(devices=[NUMPY])
            with pytest.raises(df.errors.InvalidArgumentError, match=f"train.py:{blank_lines + 1}"):
                session.run([model.step, names["picked"]], model.feeds() | {rows: [8]})
    assert len(made) == 1


def test_no_constant_of_the_users_is_stored(local_session, made, stored_results):
    secret = np.random.default_rng(0).random((8, 8), np.float32)
    for _ in range(2):
        with df.Graph().as_default():
            model = Deep(8, 6)
            fetches = model.step, model.x @ secret * secret[0, 0]
            _, found = local_session(devices=[NUMPY]).run(fetches, model.feeds())
        wanted = model.feeds()[model.x] @ secret * secret[0, 0]
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)
    (stored,) = stored_results.glob("plans/programs/*")
    assert len(made) == 1
    assert secret[0, 0].tobytes() not in stored.read_bytes()
    assert not (stored_results / "plans").stat().st_mode & 0o077


def test_a_stored_plan_warns_again(local_session, made):
    for _ in range(2):
        with df.Graph().as_default():
            loss = sum(df.reduce_sum(df.sin(df.Variable(np.eye(3))) @ np.eye(3)) for _ in range(6))
            step = df.train.AdamOptimizer().minimize(loss)
            session = local_session(devices=[NUMPY] * 2, strategy=df.distribute.MirroredStrategy())
            with pytest.warns(UserWarning, match="no batch to split"):
                session.plan(step)
    assert len(made) == 1


@pytest.mark.parametrize("part", ["programs", "functions"])
@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x[:-9] + bytes(9), lambda x: b""])
def test_a_damaged_file_is_replaced(made, stored_results, part, damage):
    first = planned()
    (path,) = stored_results.glob(f"plans/{part}/*")
    path.write_bytes(damage(path.read_bytes()))
    assert planned()._schedule == planned()._schedule == first._schedule
    assert len(made) == 2


class Planted:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_entry_that_is_no_plan_is_not_run(made, stored_results, tmp_path):
    planned()
    (pointer,) = stored_results.glob("plans/functions/*")
    for data in (pickle.dumps(Planted(tmp_path / "planted")), pickle.dumps([1]), b"nonsense"):
        DiskCache(stored_results / "plans", 1 << 20).store(Entry((pointer.name,), data))
        planned()
    assert len(made) == 4
    assert not (tmp_path / "planted").exists()


def test_another_users_folder_is_not_used(made, stored_results, monkeypatch):
    planned()
    monkeypatch.setattr("dataflow.support.system.user", lambda: os.getuid() + 1)
    planned()
    planned(batch=9)
    assert len(made) == 3
    assert len(list(stored_results.glob("plans/programs/*"))) == 1


def test_the_folder_is_bounded(stored_results, monkeypatch):
    monkeypatch.setattr(stored_plans, "_MOST_PLANS", 4)
    for batch in range(2, 9):
        planned(batch=batch)
        assert 0 < len(list(stored_results.glob("plans/*/*"))) <= 2 * 4


def test_it_can_be_switched_off(made, stored_results, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "plan_cache")
    assert planned() is not planned()
    assert len(made) == 2
    assert not stored_results.exists()


def test_the_code_is_known_by_its_text_unless_that_changes_under_a_process(tmp_path):
    source = tmp_path / "placement" / "module.py"
    source.parent.mkdir()

    def digest(text, edited=False):
        source.write_text(text)
        os.utime(source, (time.time() - 60,) * 2)
        code = (
            "import pathlib, sys; from workers.support import result_cache as r;"
            f"r._ROOT, r._CLOCK_ERROR = pathlib.Path(sys.argv[1]), 0;"
            f"{edited} and pathlib.Path(sys.argv[2]).touch(); print(r._code_digest().hex())"
        )
        command = [sys.executable, "-c", code, tmp_path, source]
        return subprocess.check_output(command, cwd=Path(__file__).parents[3]).strip()

    assert digest("a = 1") == digest("a = 1") != digest("a = 2")
    assert not digest("a = 1", edited=True)
