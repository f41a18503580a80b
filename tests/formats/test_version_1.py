"""Files that the first release wrote mean what they meant. Mend the code, and never the files.

The saved model's is in tests/dataflow/saved_model/.
"""

import json
import re

import numpy as np
import pytest
from starlette.testclient import TestClient

import dataflow as df
from placement.dashboard.reader import Logs
from placement.dashboard.server import application
from tests.formats import programs
from tests.formats.programs import NUMPY, VERSION_1, X
from workers.cli import main

EXPECTED = json.loads((VERSION_1 / "expected.json").read_text())
PLAN = json.loads((VERSION_1 / "plan.json").read_text())


def assert_close(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            assert_close(found[key], value)
    else:
        np.testing.assert_allclose(np.ravel(found), np.ravel(expected), 1e-4, 1e-6)


def test_no_file_names_a_folder_or_a_host():
    for file in (x for x in VERSION_1.rglob("*") if x.is_file()):
        text = file.read_bytes()
        assert set(re.findall(rb'"file": "([^"]*)"', text)) <= {b"train.py"}
        assert set(re.findall(rb'"host": "([^"]*)"', text)) <= {b"host"}


def test_a_checkpoint_restores_and_training_goes_on_as_it_did(local_session):
    expected, training = EXPECTED["checkpoints"], programs.Training()
    session = local_session(devices=[NUMPY])
    path = df.train.latest_checkpoint(VERSION_1 / "checkpoints")
    assert df.train.Saver().restore(session, path) == programs.METADATA
    values = session.run({x.op.name: x for x in df.global_variables()})
    assert {name: x.tolist() for name, x in values.items()} == expected["variables"]
    for name, value in programs.TYPED.items():
        np.testing.assert_array_equal(values[f"typed/{name}"], value, strict=True)
    assert dict(df.train.list_variables(path)) == {k: list(x.shape) for k, x in values.items()}
    for found, recorded in zip(training.steps(session, 3), expected["next"], strict=True):
        assert_close(found, recorded)


def test_an_index_lists_its_checkpoints_and_takes_more(kept, local_session):
    folder = kept / "checkpoints"
    paths = df.train.get_checkpoint_state(folder).all_model_checkpoint_paths
    assert paths == [str(folder / "model-2"), str(folder / "model-4")]
    assert [df.train.load_variable(path, "global_step") for path in paths] == [2, 4]
    df.train.Saver([df.Variable(0)], max_to_keep=2).save(
        local_session(devices=[NUMPY]), folder / "model", 5
    )
    # That index does not say how many its run chose to keep, so all stay.
    paths = df.train.get_checkpoint_state(folder).all_model_checkpoint_paths
    assert paths == [str(folder / f"model-{step}") for step in (2, 4, 5)]
    assert len(list(folder.iterdir())) == 4


def test_a_fit_resumes_partway_through_an_epoch(kept):
    expected, counter = EXPECTED["fit"], programs.Counter()
    with programs.models_on_numpy():
        model = programs.classifier()
        assert_close(programs.fit(model, kept / "fit", counter), expected["history"])
        # They are the first epoch's, which only the checkpoint holds.
        for found, recorded in zip(model.get_weights(), expected["weights"], strict=True):
            assert_close(found, recorded)
    assert counter.steps == 5
    assert not (kept / "fit" / "best.safetensors").exists()


def test_a_model_s_weights_load():
    with programs.models_on_numpy():
        model = programs.classifier()
        model.load_weights(VERSION_1 / "weights.safetensors")
        assert [x.tolist() for x in model.get_weights()] == EXPECTED["fit"]["weights"]
        assert_close(model.predict(X), EXPECTED["fit"]["scores"])


def asking(folder):
    client = TestClient(application(Logs(folder), None))
    (run,) = client.get("/api/runs").json()
    query = {"run": run["name"], "plan": "".join(plan["id"] for plan in run["plans"])}
    return run, lambda question: client.get(f"/api/{question}", params=query)


def stored(folder, pattern):
    (file,) = folder.glob(f"run/dataflow-log/{pattern}")
    return file


def test_the_dashboard_shows_all_of_a_run():
    run, ask = asking(VERSION_1 / "run")
    lines = list(map(json.loads, stored(VERSION_1, "*.jsonl").read_text().splitlines()))
    last = {line["kind"]: line for line in lines}
    (plan,) = run["plans"]
    assert (run["state"], run["problems"]) == ("finished", [])
    assert (plan["label"], plan["runs"], plan["timed"]) == ("step, total on [12, 2]", 3, True)
    assert (plan["started"], plan["seconds"]) == (lines[0]["started"], last["plan"]["seconds"])

    curves, w = ask("curves").json(), np.array([1.0, 2.0])
    for step, (at, _, *values) in enumerate(curves["scalars"]["loss"]):
        assert (at, values) == (step, pytest.approx([np.square(X @ w).sum()] * 3, 1e-5))
        w -= 0.02 * X.T @ X @ w
    assert step == 2
    assert [point[0] for point in curves["seconds"][plan["id"]]] == [1, 2]

    assert ask("plan").text == stored(VERSION_1, "*.plan.json").read_text()
    assert ask("kernels").json() == json.loads(stored(VERSION_1, "*.kernels.json").read_text())
    analysis = ask("analysis").json()
    assert analysis["measured"]["seconds"] in [x["seconds"] for x in lines if x["kind"] == "timing"]
    assert analysis["predicted"]["seconds"] == ask("plan").json()["predicted_seconds"]
    assert any("square asked for GPU:0" in x["text"] for x in analysis["findings"])
    assert all("product" in ask(question).text for question in ("dot", "graphml", "trace"))


def test_the_dashboard_shows_a_plan_of_several_segments(kept):
    stored(kept, "*.plan.json").write_text(json.dumps(PLAN))
    _, ask = asking(kept / "run")
    assert ask("plan").json() == PLAN
    assert PLAN["notes"][0] in [x["text"] for x in ask("analysis").json()["findings"]]
    assert all(f'label="{op["name"]}\\n' in ask("dot").text for op in PLAN["ops"])


def fields(value, path=""):
    """Each path of keys, with the kind of its value."""
    if isinstance(value, dict):
        return {x for key, item in value.items() for x in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, "list"), *(x for item in value for x in fields(item, f"{path}[]"))}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def test_a_plan_still_has_every_field(local_session):
    """Other programs read this format, so what is written must stay as well."""
    with df.Graph().as_default():
        whole = local_session(devices=[NUMPY] * 2).plan(*programs.towers()).to_json()
    today = fields(json.loads(whole)) | fields(json.loads(programs.plan_json()))
    old = fields(PLAN) | fields(json.loads(stored(VERSION_1, "*.plan.json").read_text()))
    # A segment's plan has the fields of any other, and the planner decides what is null.
    today, old = ({(x.replace(".segments[].plan", ""), y) for x, y in z} for z in (today, old))
    assert {x for x in old - today if x[1] != "NoneType"} == set()


def test_a_problem_gets_its_answer(capsys):
    assert main(["place", str(VERSION_1 / "problem.json")]) == 0
    starts = {"n0": 0, "n1": 16, "n2": 25, "large": 27.5}
    nodes = {name: {"device": "b", "start": start} for name, start in starts.items()}
    nodes["apart"] = {"device": "a", "start": 33.5}
    assert json.loads(capsys.readouterr().out) == {"makespan": 36.5, "nodes": nodes}
