"""What people type: placement problems and device names."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

import dataflow as df
from dataflow.core.device_names import DeviceName
from tests.formats.programs import VERSION_1
from tests.fuzz.harness import REFUSED, attempt, capped, damaged_bytes, damaged_json, fuzzed
from tests.placement import problems
from workers.cli import main

PROBLEM = (VERSION_1 / "problem.json").read_bytes()


def test_a_problem_gets_a_sound_schedule_or_one_line(tmp_path, capsys):
    file = tmp_path / "problem.json"

    @fuzzed(100)
    @given(damaged_json(json.loads(PROBLEM)).map(str.encode) | damaged_bytes(PROBLEM))
    @example(PROBLEM.replace(b'"to": "', b'"to": "' + b"x" * 5000))
    def check(data):
        file.write_bytes(data)
        with capped():
            status = main(["place", str(file), "--seconds", "0"])
        out, error = capsys.readouterr()
        if status:
            assert (status, out, error.count("\n")) == (1, "", 1)
            assert len(error) < 1000
            return
        problem = json.loads(data, object_hook=lambda x: {k: x[k] for k in x if x[k] is not None})
        problem["edges"] = [{"cost": 0} | edge for edge in problem.get("edges", [])]
        problems.check(problem, json.loads(out))

    check()


_PARTS = ["/", "job:", "worker", "ps", "replica:", "task:", "device:", "GPU", "cpu", ":", "*", "\n"]
_PARTS += ["0", "1", "007", "9" * 11, "-1", "\N{ARABIC-INDIC DIGIT ONE}"]
_NAMES = ["/job:worker/replica:0/task:1/device:GPU:12", "cpu:0"]


@fuzzed(150)
@given(
    st.lists(st.sampled_from(_PARTS)).map("".join)
    | st.one_of(*(damaged_bytes(x.encode()) for x in _NAMES)).map(lambda x: x.decode("latin-1"))
    | st.sampled_from([b"GPU:0", 0, ["GPU:0"], "/" * 100_000])
)
def test_a_device_name_is_refused_or_means_what_it_prints_as(text):
    assert (attempt(df.device, text) is REFUSED) == (attempt(DeviceName.parse, text) is REFUSED)
    if (name := attempt(DeviceName.parse, text)) is not REFUSED:
        assert DeviceName.parse(str(name)) == name
        assert all(str(x) in text.upper() for x in vars(name).values() if x is not None)
