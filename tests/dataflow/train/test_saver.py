"""Checkpoints: what they hold, where they load, and what survives damage."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import dataflow as df

ROOT = Path(__file__).parents[3]
NUMPY = df.LogicalDevice("CPU", driver="numpy")


class Model:
    def __init__(self):
        df.set_random_seed(0)
        self.x = df.placeholder(df.float32, [None, 3])
        self.w = df.Variable(df.random_normal([3, 2]), name="w")
        self.count = df.train.get_or_create_global_step()
        self.prediction = self.x @ self.w
        loss = df.reduce_mean(df.square(df.nn.dropout(self.prediction, 0.5) - 1))
        self.step = df.train.AdamOptimizer(0.1).minimize(loss, self.count)
        self.feeds = {self.x: np.arange(15).reshape(5, 3) / 10}

    def train(self, session, steps):
        for _ in range(steps):
            session.run(self.step, self.feeds)


def in_new_process(code, folder):
    preamble = (
        "import sys, dataflow as df; from tests.dataflow.train.test_saver import *\n"
        "from workers.session import LocalSession\n"
        "model, folder = Model(), sys.argv[1]; saver = df.train.Saver()\n"
        "session = LocalSession(devices=[NUMPY], deterministic=True)\n"
    )
    command = [sys.executable, "-c", preamble + code, folder]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


@pytest.fixture
def session(local_session):
    return local_session(devices=[NUMPY], deterministic=True)


@pytest.fixture
def saved(session, tmp_path):
    """A model after ten steps, its Saver, and its checkpoint."""
    model = Model()
    model.train(session, 10)
    saver = df.train.Saver()
    return model, saver, saver.save(session, tmp_path / "model", model.count)


def test_resuming_in_a_new_process_is_as_if_nothing_had_happened(saved, session, tmp_path):
    first = in_new_process("model.train(session, 5); saver.save(session, folder + '/m')", tmp_path)
    assert first.returncode == 0, first.stderr
    model, saver, _ = saved
    model.train(session, 1)
    expected = session.run(df.global_variables())

    saver.restore(session, df.train.latest_checkpoint(tmp_path))
    assert session.run(model.count) == 5
    model.train(session, 6)

    np.testing.assert_equal(session.run(df.global_variables()), expected)


def test_a_checkpoint_of_four_replicas_loads_on_two_and_on_one(tmp_path):
    model, strategy = Model(), df.distribute.MirroredStrategy()
    with df.Session(devices=4, strategy=strategy) as session:
        model.train(session, 3)
        path = df.train.Saver().save(session, tmp_path / "données à part" / "model")
        expected = session.run(model.prediction, model.feeds)
    for count in 2, 1:
        with df.Session(devices=count, strategy=strategy) as session:
            model.train(session, 1)
            df.train.Saver().restore(session, path)
            np.testing.assert_allclose(session.run(model.prediction, model.feeds), expected, 1e-6)


def test_any_safetensors_reader_opens_it(saved, session):
    model, _, path = saved
    tensors = safetensors.numpy.load_file(path + ".safetensors")
    assert path.endswith("model-10")
    assert set(tensors) == {"w", "w/Adam", "w/Adam_1", "Adam/steps", "global_step"}
    np.testing.assert_array_equal(tensors["w"], session.run(model.w), strict=True)


def test_every_type_and_shape_and_the_metadata_come_back(session, tmp_path):
    arrays = [np.array(True), np.zeros((0, 3), np.uint16), np.arange(6.0).reshape(2, 3).T]
    variables = [df.Variable(array) for array in arrays]
    saver = df.train.Saver()
    path = saver.save(session, tmp_path / "m", metadata={"époque": 2, "loss": np.float32(0.5)})
    session.run([variable.assign(df.zeros_like(variable)) for variable in variables])
    assert saver.restore(session, path + ".safetensors") == {"époque": 2, "loss": 0.5}
    for restored, array in zip(session.run(variables), arrays, strict=True):
        np.testing.assert_array_equal(restored, array, strict=True)
    with pytest.raises(TypeError, match="must be JSON"):
        saver.save(session, tmp_path / "m", metadata={1, 2})


def test_the_last_few_of_each_prefix_are_kept_across_savers(session, tmp_path):
    df.Variable(1)
    assert df.train.latest_checkpoint(tmp_path / "nowhere") is None
    df.train.Saver().save(session, tmp_path / "best")
    for step in 1, 2, 30, 4:
        df.train.Saver(max_to_keep=2).save(session, tmp_path / "model", step)
    assert sorted(os.listdir(tmp_path)) == [
        "best.safetensors", "checkpoints.json", "model-30.safetensors", "model-4.safetensors",
    ]  # fmt: skip
    assert df.train.latest_checkpoint(tmp_path) == str(tmp_path / "model-4")


def test_a_mismatch_lists_everything_and_changes_nothing_but_a_part_restores(saved, local_session):
    _, _, path = saved
    with df.Graph().as_default():
        df.Variable(df.zeros([3, 4]), name="w")
        count, head = (
            df.train.get_or_create_global_step(),
            df.Variable(df.zeros([3, 2]), name="head"),
        )
        session = local_session(devices=[NUMPY], deterministic=True)
        with pytest.raises(df.errors.NotFoundError) as caught:
            df.train.Saver().restore(session, path)
        assert "'head' is float32[3,2], and not in" in str(caught.value)
        assert "'w' is float32[3,4], and float32[3,2] in" in str(caught.value)
        assert session.run(count) == 0

        df.train.Saver({"w": head}).restore(session, path)
        assert session.run(head).all()
        assert session.run(count) == 0


def test_damage_anywhere_is_reported_and_changes_nothing(saved, session):
    model, saver, path = saved
    file = Path(path + ".safetensors")
    whole = file.read_bytes()
    model.train(session, 1)
    flipped = (whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole)))
    for damaged in (*flipped, b"", whole[:7], whole[:-1], whole + b"\0"):
        file.write_bytes(damaged)
        with pytest.raises(df.errors.DataLossError, match="damaged"):
            saver.restore(session, path)
    assert session.run(model.count) == 11


@pytest.mark.parametrize(
    ("index", "error"),
    [
        ("{", df.errors.DataLossError),
        ({"version": 1, "checkpoints": [{"name": "../x", "prefix": "m"}]}, df.errors.DataLossError),
        ({"version": 2}, df.errors.UnimplementedError),
    ],
)
def test_a_bad_index_is_named(index, error, tmp_path):
    (tmp_path / "checkpoints.json").write_text(index if index == "{" else json.dumps(index))
    with pytest.raises(error, match=r"checkpoints\.json"):
        df.train.latest_checkpoint(tmp_path)


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "write fails"])
def test_a_save_that_stops_halfway_leaves_the_one_before(killed, saved, session, tmp_path):
    model, saver, path = saved
    half = os.path.getsize(path + ".safetensors") // 2
    child = in_new_process(
        f"import resource; signal.signal(signal.SIGXFSZ, signal.SIG_{'DFL' if killed else 'IGN'})\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({half}, {half}))\n"
        "saver.save(session, folder + '/model', 20)",
        tmp_path,
    )
    assert child.returncode == -signal.SIGXFSZ if killed else "Cannot save" in child.stderr
    assert df.train.latest_checkpoint(tmp_path) == path
    model.train(session, 1)
    saver.restore(session, path)
    assert session.run(model.count) == 10
    saver.save(session, tmp_path / "model", 10)
    assert sorted(os.listdir(tmp_path)) == ["checkpoints.json", "model-10.safetensors"]


def test_a_full_disk_is_named(saved, session, tmp_path, monkeypatch):
    _, saver, path = saved
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(df.errors.ResourceExhaustedError, match="the disk has 10 free"):
        saver.save(session, tmp_path / "model", 20)
    assert df.train.latest_checkpoint(tmp_path) == path


def test_a_missing_checkpoint_is_named(saved, session, tmp_path):
    _, saver, _ = saved
    with pytest.raises(df.errors.NotFoundError, match="latest_checkpoint"):
        saver.restore(session, tmp_path)
    with pytest.raises(ValueError, match="no checkpoint"):
        saver.restore(session, None)


def test_a_graph_with_no_seed_resumes_its_random_stream(local_session, tmp_path):
    draws = []
    for restores in False, True:
        with df.Graph().as_default():
            total = df.Variable(df.zeros([8]))
            step, saver = total.assign_add(df.random_uniform([8])), df.train.Saver()
            session = local_session(devices=[NUMPY])
            session.run(step)
            (saver.restore if restores else saver.save)(session, tmp_path / "model")
            draws.append(session.run(step))
    np.testing.assert_array_equal(*draws)


@pytest.mark.parametrize("was_early", [True, False], ids=["same script", "fine-tuning"])
def test_state_that_is_built_after_the_saver(was_early, session, tmp_path):
    w = df.Variable(1.0)
    early = df.train.Saver()
    optimizer = df.train.MomentumOptimizer(0.5, 1.0)
    step = optimizer.minimize(w)
    session.run(step)
    path = (early if was_early else df.train.Saver()).save(session, tmp_path / "m")
    session.run(df.global_variables_initializer())
    early.restore(session, path)
    assert session.run([w, optimizer.get_slot(w, "momentum")]) == [0.5, 1 if was_early else 0]


def test_a_later_variable_is_saved_only_once_it_has_a_value(session, tmp_path):
    df.Variable(1.0, name="w")
    saver = df.train.Saver()
    first = df.placeholder(df.float32, [])
    fed = df.Variable(first, name="fed")
    df.Variable(2.0, name="late")
    assert set(dict(df.train.list_variables(saver.save(session, tmp_path / "m")))) == {"w", "late"}
    session.run(fed.initializer, {first: 3})
    assert df.train.load_variable(saver.save(session, tmp_path / "m"), "fed") == 3
