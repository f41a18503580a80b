import json

import pytest

from tests.placement.problems import check
from workers.cli import main

PROBLEM = {
    "devices": [{"name": "a"}, {"name": "b"}],
    "nodes": [{"name": name, "cost": [3, 4]} for name in ("x", "y", "ü")],
    "edges": [{"from": "x", "to": "ü", "cost": 1}],
}


@pytest.mark.parametrize("seconds", [[], ["--seconds", "0"]])
def test_it_prints_a_schedule(tmp_path, capsys, seconds):
    (path := tmp_path / "problem.json").write_text(json.dumps(PROBLEM))
    assert main(["place", str(path), *seconds]) == 0
    result = json.loads(capsys.readouterr().out)
    check(PROBLEM, result)
    assert result["makespan"] == 6


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [(None, [], "no file"), (b"\xff\x00\x01", [], "JSON"), (b"{}", ["--seconds=nan"], "nan")],
)
def test_a_fault_is_one_line(tmp_path, capsys, content, arguments, words):
    path = tmp_path / "problem.json"
    if content:
        path.write_bytes(content)
    assert main(["place", str(path), *arguments]) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert words in error
