"""A long wait names its stage on a terminal, and nowhere else."""

import io
import sys
import time

import pytest
from rich.console import Console
from rich.file_proxy import FileProxy

import dataflow as df
from dataflow.support import progress
from dataflow.support.progress import stage
from tests.workers.cluster.test_actors import wait_until


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    """Its one element is the time."""
    now = [1000.0]
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_wait", progress._Wait())
    monkeypatch.setattr(progress, "seconds", progress.defaultdict(float))
    return now


def spend(clock, seconds, name="planning"):
    with stage(name):
        clock[0] += seconds
        time.sleep(0.02)


def test_stages_that_follow_each_other_are_one_wait(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    spend(clock, 1.5, "starting")
    assert terminal.getvalue() == ""
    clock[0] += 0.1
    with pytest.raises(KeyboardInterrupt), stage("tracing"):
        clock[0] += 1
        wait_until(lambda: "dataflow: tracing (3 s)" in terminal.getvalue())
        with stage("compiling"):
            clock[0] += 2
            wait_until(lambda: "dataflow: compiling (5 s)" in terminal.getvalue())
        raise KeyboardInterrupt
    assert terminal.getvalue().endswith("\r\x1b[K") and "\n" not in terminal.getvalue()
    assert progress.seconds == pytest.approx({"starting": 1.5, "tracing": 1, "compiling": 2})


def test_a_cause_that_ctrl_c_cut_short_does_not_swallow_later_ones(clock):
    def interrupted_before_its_exit():
        progress.charged("saving").__enter__()

    interrupted_before_its_exit()
    with progress.charged("input"), progress.charged("python"):
        clock[0] += 2
    assert progress.seconds == {"input": 2}


def test_brief_stages_between_steps_show_nothing(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    for _ in range(8):
        spend(clock, 0.4)
        clock[0] += 0.5
    assert terminal.getvalue() == ""


@pytest.mark.parametrize("stream", [io.StringIO(), None])
def test_nothing_is_written_elsewhere(stream, clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    spend(clock, 60)
    assert stream is None or stream.getvalue() == ""


@pytest.mark.parametrize("how", ["dumb", "under a bar"])
def test_where_a_line_cannot_be_redrawn_each_stage_gets_one(how, clock, monkeypatch):
    terminal = Terminal()
    proxy = FileProxy(Console(file=terminal, color_system=None), terminal)
    monkeypatch.setenv("TERM", how)
    monkeypatch.setattr(sys, "stderr", terminal if how == "dumb" else proxy)
    with stage("planning"):
        clock[0] += 3
        wait_until(terminal.getvalue)
    spend(clock, 3)
    assert terminal.getvalue() == "dataflow: planning\n"


def test_a_first_run_has_each_stage_and_a_steady_one_none(local_session, monkeypatch):
    monkeypatch.setattr(progress, "seconds", progress.defaultdict(float))
    step = df.Variable(1.0).assign_add(1.0)
    session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
    session.run(step)
    assert progress.seconds.keys() == {"starting", "planning", "compiling", "loading weights"}
    progress.seconds.clear()
    session.run(step)
    assert not progress.seconds
