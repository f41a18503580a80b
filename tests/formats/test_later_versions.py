"""A later version may have changed any field but `version`, and is never called damaged."""

import json

import pytest

import dataflow as df
from tests.formats import programs, rewriting
from tests.formats.test_version_1 import asking, stored
from workers.cli import main

LATER = json.dumps({"version": 2})
ADVICE = "has format version 2, and this release reads up to version 1. Upgrade"


def refused():
    return pytest.raises(df.errors.UnimplementedError, match=ADVICE)


def test_a_checkpoint_and_an_index(kept):
    (kept / "model.safetensors").write_bytes(rewriting.sealed({}, LATER))
    (kept / "checkpoints.json").write_text(LATER)
    for path in (kept / "model", kept):
        with refused():
            df.train.list_variables(path)


def test_a_fit(kept):
    file = kept / "fit" / "fit-4.safetensors"
    tensors, manifest = rewriting.opened(file)
    file.write_bytes(rewriting.sealed(tensors, manifest | {"metadata": {"fit": {"version": 2}}}))
    with programs.models_on_numpy(), refused():
        programs.fit(programs.classifier(), file.parent, programs.Counter())


def test_each_file_of_a_run(kept):
    _, ask = asking(kept / "run")
    for question in ("plan", "kernels"):
        stored(kept, f"*.{question}.json").write_text(LATER)
        assert ADVICE in ask(question).json()["error"]
    stored(kept, "*.jsonl").write_text(LATER + "\n")
    assert ADVICE in asking(kept / "run")[0]["problems"][0]


def test_a_problem(kept, capsys):
    (kept / "problem.json").write_text(LATER)
    assert main(["place", str(kept / "problem.json")]) == 1
    assert ADVICE in capsys.readouterr().err
