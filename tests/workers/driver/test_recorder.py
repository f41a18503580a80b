import json
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dataflow as df
from placement.dashboard.answers import answer
from placement.dashboard.reader import Logs
from tests.placement.dashboard.runs import record
from workers.driver.recorder import _timing
from workers.planning.planner import Sample
from workers.session import LocalSession

UNCLOSED = """
import os, sys, time
import dataflow as df
from workers.session import LocalSession

count = df.summary.scalar("count", df.Variable(0.0).assign_add(1.0))
sess = LocalSession(logdir=sys.argv[1])
for _ in range(3):
    sess.run(count)
if sys.argv[2] == "crash":
    while b'"runs":3' not in open(sess._recorder._log._journal, "rb").read():
        time.sleep(0.05)
    os._exit(0)
"""


def curve(logdir, tag):
    return [(x.step, x.mean) for x in Logs(logdir).runs()[0].curves[tag]]


def test_recording_changes_no_value_and_keeps_every_one(tmp_path):
    losses = record(tmp_path, LocalSession)
    assert losses == record(None, LocalSession)
    assert curve(tmp_path, "loss") == list(enumerate(losses))
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(x.step, x.value) for x in events.Scalars("loss")] == list(enumerate(losses))


def test_a_plan_comes_with_its_timings_and_kernels(tmp_path):
    record(tmp_path, LocalSession)
    logs = Logs(tmp_path)
    (log,) = logs.runs()[0].plans
    plan, analysis, kernels = (
        json.loads(answer(logs, x, tmp_path.name, log.id)) for x in ("plan", "analysis", "kernels")
    )
    assert log.usage.runs == 5 and log.usage.seconds > 0
    measured = analysis["measured"]
    for share in measured["shares"]:
        assert share["compute"] > 0
        assert sum(share.values()) == pytest.approx(measured["seconds"])
    for program in plan["programs"]:
        has_source = [x is not None for x in kernels["steps"][str(program["device"])]]
        assert has_source == [step["kind"] == "launch" for step in program["steps"]]


def test_a_plan_that_never_runs_is_recorded(local_session, tmp_path):
    x = df.placeholder(df.float32, [None], name="x")
    local_session(logdir=tmp_path).plan(df.square(x, name="y"), {x: np.ones(3)})
    (log,) = Logs(tmp_path).runs()[0].plans
    assert (log.usage.label, log.usage.runs, log.usage.seconds) == ("y on [3]", 0, None)


def test_steps_count_updates_so_an_evaluation_lands_beside_them(local_session, tmp_path):
    weight = df.Variable(0.0)
    update, seen = weight.assign_add(1.0), df.summary.scalar("seen", weight)
    with local_session(logdir=tmp_path) as sess:
        for fetch in (update, update, seen, update, seen):
            sess.run(fetch)
    assert curve(tmp_path, "seen") == [(2, 2), (3, 3)]


def test_the_global_step_numbers_summaries_where_there_is_one(local_session, tmp_path):
    one = df.summary.scalar("one", 1.0)
    jump = df.train.get_or_create_global_step().assign_add(100)
    with local_session(logdir=tmp_path) as sess:
        for _ in range(2):
            sess.run([jump, one])
    assert curve(tmp_path, "one") == [(0, 1), (100, 1)]


@pytest.mark.parametrize("ending", ["exit", "crash"])
def test_a_session_that_is_never_closed_leaves_its_log(tmp_path, ending):
    subprocess.run([sys.executable, "-c", UNCLOSED, tmp_path, ending], check=True, timeout=120)
    assert curve(tmp_path, "count") == [(0, 1), (1, 2), (2, 3)]
    assert Logs(tmp_path).runs()[0].journals[0].ended == (ending == "exit")


def test_another_hosts_clock_is_moved_into_the_run():
    steps = {0: np.array([[101.0, 102.0]]), 1: np.array([[7.0, 8.0], [8.0, 9.0]])}
    timing = _timing(0, Sample(None, 1, 100.0, 104.0, steps))
    assert timing.steps == {0: [[1, 2]], 1: [[1, 2], [2, 3]]}


def test_a_logdir_that_cannot_be_used_is_refused(local_session, tmp_path):
    (tmp_path / "file").touch()
    for logdir in (tmp_path / "file", "", "bucket://runs", 3):
        with pytest.raises(df.errors.InvalidArgumentError, match=r"logdir|Cannot record"):
            local_session(logdir=logdir)
