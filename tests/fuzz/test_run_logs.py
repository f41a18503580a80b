"""Whatever a run's files hold, the dashboard answers in JSON and a report is written."""

import json
import re
import shutil

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from starlette.testclient import TestClient

from placement.dashboard import page
from placement.dashboard.answers import ABOUT_A_PLAN, ABOUT_A_RUN
from placement.dashboard.reader import Logs
from placement.dashboard.server import application
from tests.formats.programs import VERSION_1
from tests.fuzz.harness import capped, damaged_bytes, damaged_json, fuzzed, strict_json
from workers.cli import main

FOLDER = VERSION_1 / "run" / "dataflow-log"


@st.composite
def damaged_journal(draw, lines):
    at = draw(st.sampled_from(range(len(lines))))
    changed = draw(damaged_json(json.loads(lines[at]))).encode() + b"\n"
    return b"".join([*lines[:at], changed, *lines[at + 1 :]])


def damaged(file):
    data = file.read_bytes()
    if file.suffix == ".jsonl":
        changed = damaged_journal(data.splitlines(keepends=True))
    else:
        changed = damaged_json(json.loads(data)).map(str.encode)
    return st.tuples(
        st.just(file.name), st.one_of(changed, changed.map(bytes), damaged_bytes(data))
    )


FILES = st.one_of(*map(damaged, sorted(FOLDER.iterdir())))


def replaced(pattern, old, new):
    (file,) = FOLDER.glob(pattern)
    data, count = re.subn(old, new, file.read_bytes())
    assert count
    return file.name, data


@pytest.fixture
def run_with(tmp_path):
    """Makes a run in which one file has other contents. Each has a folder of its own."""
    count = 0

    def make(name, data):
        nonlocal count
        shutil.rmtree(tmp_path / str(count), ignore_errors=True)
        count += 1
        folder = shutil.copytree(FOLDER, tmp_path / str(count) / FOLDER.name)
        (folder / name).write_bytes(data)

    return make


def test_the_dashboard(run_with, tmp_path):
    @fuzzed(20)
    @given(FILES)
    @example(replaced("*.plan.json", rb'"bytes": ', b'"bytes": ' + b"9" * 400))
    @example(replaced("*.plan.json", rb'"live_bytes": \d+', b'"live_bytes": NaN'))
    @example(replaced("*.plan.json", rb'"start": [^,]+', b'"start": 1e308'))
    @example(replaced("*.kernels.json", rb"\A", b"[" * 5000))
    @example(replaced("*.jsonl", rb'"end"', b'"end","more":' + b"[" * 5000))
    def check(file):
        run_with(*file)
        with capped():
            (run,) = strict_json(client.get("/api/runs").text)
            asked = [(x, plan["id"]) for plan in run["plans"] for x in ABOUT_A_PLAN]
            for question, plan in [*((x, "") for x in ABOUT_A_RUN), *asked]:
                response = client.get(f"/api/{question}", params={"run": run["name"], "plan": plan})
                assert response.status_code in (200, 422)
                if response.status_code == 422:
                    assert len(strict_json(response.text)["error"]) < 1000
                elif question not in ("dot", "graphml"):
                    strict_json(response.text)

    with TestClient(application(Logs(tmp_path), None)) as client:
        check()


def test_a_report(run_with, tmp_path, monkeypatch):
    # Megabytes of libraries, which no run's file has a part in.
    monkeypatch.setattr(page, "_LIBRARIES", {})

    @fuzzed(10)
    @given(FILES)
    def check(file):
        run_with(*file)
        with capped():
            assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0

    check()
