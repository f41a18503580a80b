import json
import math
import shutil

import numpy as np
import pytest
from tensorboardX.proto.summary_pb2 import Summary

from placement.dashboard import writer
from placement.dashboard.answers import answer
from placement.dashboard.reader import Logs
from placement.dashboard.records import KEPT_SAMPLES, Timing
from placement.dashboard.series import Series
from placement.dashboard.writer import LogWriter, checked_folder


def scalar(value, tag="loss"):
    return Summary(value=[{"tag": tag, "simple_value": value}]).SerializeToString()


def write(folder, values, first=0):
    log = LogWriter(checked_folder(folder))
    for step, value in enumerate(values, first):
        log.add_summary(scalar(value), step, thin=True)
        log.flush()
    return log


def curve(folder):
    return [(x.step, x.mean) for x in Logs(folder).runs()[0].curves["loss"]]


def listed(folder):
    return json.loads(answer(Logs(folder), "runs"))


def test_a_long_series_keeps_its_mean_its_extremes_and_its_end():
    values = np.random.default_rng(0).normal(size=4096)
    series = Series(64)
    for step, value in enumerate(values):
        series.add(step, 0.0, value)
    assert len(series.points) == 32
    for point, part in zip(series.points, values.reshape(32, -1), strict=True):
        assert point[2:] == pytest.approx((part.mean(), part.min(), part.max()))
    assert series.points[-1].step == 4095


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_value_that_is_not_finite_survives_thinning(bad):
    series = Series(8)
    for step in range(64):
        series.add(step, 0.0, bad if step in (1, 40) else 1.0)
    assert [x.mean for x in series.points] == [None, 1.0, None, 1.0]


def test_a_long_run_takes_bounded_space(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CURVE_POINTS", 64)
    monkeypatch.setattr(writer, "_LEAST_BYTES_TO_COMPACT", 4096)
    log = LogWriter(checked_folder(tmp_path))
    plan = log.add_plan("{}", "train")
    (journal,) = tmp_path.glob("*/*.jsonl")
    sizes = []
    for step in range(20_001):
        log.add_run(plan, 0.5)
        log.add_summary(scalar(step), step, thin=True)
        if step % 20 == 0:
            log.add_timing(Timing(plan, step, 0.5, {0: [(0.0, 0.5)] * 20}))
            log.flush()
            sizes.append(journal.stat().st_size)
    log.close()
    assert max(sizes[500:]) < 1.2 * max(sizes[:250])
    assert next(tmp_path.glob("events.*")).stat().st_size < 20_000
    (run,) = Logs(tmp_path).runs()
    steps = [x.step for x in run.curves["loss"]]
    assert steps == sorted(set(steps)) and steps[-1] == 20_000 and len(steps) < 256
    assert run.plans[0].usage.runs == 20_001
    assert [x.run for x in run.plans[0].timings] == list(range(0, 20_001, 20))[-KEPT_SAMPLES:]


def test_many_small_plans_do_not_push_out_the_main_one(tmp_path):
    log = LogWriter(checked_folder(tmp_path))
    log.add_run(log.add_plan("{}", "main"), 100.0)
    for _ in range(3 * writer.KEPT_PLANS):
        log.add_run(log.add_plan("{}", "odd size"), 0.1)
    log.close()
    plans = Logs(tmp_path).runs()[0].plans
    assert len(plans) == len(list(tmp_path.glob("*/*.plan.json"))) == writer.KEPT_PLANS
    assert plans[0].usage.label == "main"


def test_a_journal_cut_at_any_byte_shows_what_came_before(tmp_path):
    write(tmp_path, [3, 2, 1]).close()
    (journal,) = tmp_path.glob("*/*.jsonl")
    whole = journal.read_bytes()
    for length in range(len(whole)):
        journal.write_bytes(cut := whole[:length])
        (read,) = Logs(tmp_path).runs()[0].journals
        complete = cut.endswith(b"\n") or whole[length] == ord("\n")
        records = cut.count(b"\n") + (whole[length] == ord("\n"))
        assert [x.mean for x in read.curves.get("loss", [])] == [3, 2, 1][: max(records - 1, 0)]
        assert ["half written" in x for x in read.problems] == ([] if complete else [True])


def test_damage_is_reported_and_unknown_kinds_are_not(tmp_path):
    write(tmp_path, [3, 2]).close()
    (journal,) = tmp_path.glob("*/*.jsonl")
    header, first, *rest = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join([header, b'{"kind":"new"}\n', b"\xff\x00\n", first, *rest]))
    assert curve(tmp_path) == [(0, 3), (1, 2)]
    (problem,) = listed(tmp_path)[0]["problems"]
    assert "left out: 1, the first on line 3" in problem


def test_a_later_version_is_not_guessed_at(tmp_path):
    write(tmp_path, [1]).close()
    (journal,) = tmp_path.glob("*/*.jsonl")
    journal.write_text(journal.read_text().replace('"version":1', '"version":2'))
    assert "version 2" in listed(tmp_path)[0]["problems"][0]
    assert Logs(tmp_path).runs()[0].curves == {}


def test_a_restart_replaces_the_steps_that_it_repeats(tmp_path):
    write(tmp_path, [9, 8, 7]).close()
    log = write(tmp_path, [5, 4], first=2)
    assert listed(tmp_path)[0]["state"] == "live"
    log.close()
    assert listed(tmp_path)[0]["state"] == "finished"
    assert curve(tmp_path) == [(0, 9), (1, 8), (2, 5), (3, 4)]


def test_runs_are_found_at_any_depth(tmp_path):
    for folder in ("top", "top/a/b", "top/top"):
        write(tmp_path / folder, [1]).close()
    assert {run["name"] for run in listed(tmp_path / "top")} == {"top", "a/b", "./top"}


def test_a_failing_disk_warns_once(tmp_path):
    log = write(tmp_path / "run", [1])
    shutil.rmtree(tmp_path / "run")
    with pytest.warns(UserWarning, match="Recording in .* has stopped") as caught:
        for step in range(3):
            log.add_run(log.add_plan("{}", "train"), 0.1)
            log.add_summary(scalar(1), step, thin=True)
        log.close()
    assert len(caught) == 1
