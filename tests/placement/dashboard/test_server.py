import os
import shutil
import socket
import tempfile
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
from starlette.testclient import TestClient

from dataflow.support import system
from placement.dashboard.reader import Logs
from placement.dashboard.server import application
from tests.placement.dashboard.runs import record, serving
from workers.cli import main
from workers.session import LocalSession


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`logs` is served. `outside` is a run beside it, to which links lead."""
    folder = tmp_path_factory.mktemp("served")
    record(folder / "logs/good", LocalSession)
    for copy in ("outside", "logs/linked-plan", "logs/cut-plan"):
        shutil.copytree(folder / "logs/good", folder / copy)
    (folder / "secret.js").write_text("top secret")
    (folder / "logs/linked-run").symlink_to(folder / "outside")
    (folder / "logs/linked-log").mkdir()
    (folder / "logs/linked-log/dataflow-log").symlink_to(folder / "outside/dataflow-log")
    for path in folder.glob("logs/linked-plan/*/*.json"):
        path.unlink()
        path.symlink_to(folder / "outside/dataflow-log" / path.name)
    for path in folder.glob("logs/cut-plan/*/*.json"):
        path.write_bytes(path.read_bytes()[:100])
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder / "logs") as server:
        yield server


@pytest.fixture
def plan(server):
    return server.ask("runs")[0]["plans"][0]["id"]


def test_it_lists_runs_and_their_plans(server, plan):
    runs = {run["name"]: run for run in server.ask("runs")}
    assert set(runs) == {"good", "linked-plan", "cut-plan"}
    assert (runs["good"]["state"], runs["good"]["plans"][0]["runs"]) == ("finished", 5)
    assert server.ask("plan", run="good", plan=plan)["format"] == "dataflow-plan"


def test_it_listens_on_loopback_alone(server):
    sockets = [x for child in psutil.Process().children() for x in child.net_connections()]
    assert {x.laddr.ip for x in sockets if x.laddr.port == server.port} == {"127.0.0.1"}


@pytest.mark.parametrize("path", ["/", "/api/runs"])
def test_it_answers_only_to_names_of_loopback(server, path):
    def status(host):
        return server.request(path, headers={"Host": host})[0]

    assert {status(x) for x in ("localhost", "localhost:1", "127.0.0.1:80", "[::1]:80")} == {200}
    others = "other.test", "localhost.other.test", "127.0.0.1.other.test:80", "a@localhost", ""
    assert {status(x) for x in others} == {403}


def test_it_knows_whose_a_connection_is(server):
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        assert system.connecting_users(client.getsockname()[1], server.port) == {os.geteuid()}


@pytest.mark.parametrize(
    ("stranger", "mode", "status"), [(True, 0o700, 403), (True, 0o755, 200), (False, 0o700, 200)]
)
def test_another_user_sees_only_what_they_could_read(stranger, mode, status, monkeypatch):
    monkeypatch.setattr(system, "connecting_users", lambda *_: {os.getuid() + stranger})
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        (runs := Path(home, "runs")).mkdir()
        runs.chmod(0o755)
        os.chmod(home, mode)
        client = TestClient(application(Logs(runs), "localhost"), "http://localhost:6116")
        assert client.get("/api/runs").status_code == status


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_it_only_reads(server, method):
    assert server.request("/api/runs", method)[0] == 405


def test_it_serves_nothing_outside_the_folder(server, folder, plan):
    secret, outside = folder / "secret.js", quote(str(folder / "outside"))
    paths = [f"/static/{secret}", f"/static/dashboard/{'../' * 12}{secret}", "/../secret.js"]
    paths += ["/static/dashboard/%2e%2e/server.py", "/api/plan?run=good&plan=../../../secret.js"]
    paths += [f"/api/curves?run={x}" for x in ("../outside", outside, "linked-run", "linked-log")]
    assert {server.request(path)[0] for path in paths} == {404}
    assert "is missing" in server.ask("plan", run="linked-plan", plan=plan)["error"]
    assert server.ask("kernels", run="linked-plan", plan=plan) is None


@pytest.mark.parametrize("question", ["plan", "analysis", "kernels"])
def test_a_half_written_file_gets_a_message(server, plan, question):
    assert "half written" in server.ask(question, run="cut-plan", plan=plan)["error"]


def test_a_busy_port_gets_a_message(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["dashboard", str(tmp_path), "--port", str(port)]) == 1
    error = capsys.readouterr().err
    assert f"Port {port} is in use" in error and "--port" in error


def test_other_mistakes_get_one_line(tmp_path, folder, capsys):
    for arguments, words in [
        (["dashboard", tmp_path / "missing"], "is not a folder"),
        (["dashboard", tmp_path, "--port", "70000"], "65535"),
        (["report", tmp_path, "-o", tmp_path / "report.html"], "logdir="),
        (["report", folder / "outside", "-o", tmp_path / "no/report.html"], "Cannot write"),
    ]:
        assert main(list(map(str, arguments))) == 1
        error = capsys.readouterr().err
        assert words in error and error.count("\n") == 1
