"""A save harms no other run's files, and keeps what the user set on its own."""

import json
import os
import pickle
import stat
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy

import dataflow as df
from dataflow.support import writing
from dataflow.train import checkpoints
from dataflow.train.retention import Run

NUMPY = df.LogicalDevice("CPU", driver="numpy")
REFUSED = df.errors.InvalidArgumentError


class Script:
    """A run, with a graph and a Session of its own."""

    def __init__(self, open_session, value, keep):
        with df.Graph().as_default():
            self.x = df.placeholder(df.float32, [None])
            self.w = df.Variable(np.float32(value), name="w")
            self.y = self.x * df.reduce_sum(self.w)
            self.saver = df.train.Saver(max_to_keep=keep)
            self.session = open_session(devices=[NUMPY], deterministic=True)

    def save(self, prefix, *steps):
        return [self.saver.save(self.session, prefix, step) for step in steps or [None]]

    def restore(self, path):
        self.saver.restore(self.session, path)
        return self


@pytest.fixture
def script(local_session):
    return lambda value=0, keep=5: Script(local_session, value, keep)


def steps_in(folder):
    paths = df.train.get_checkpoint_state(folder).all_model_checkpoint_paths
    assert len(os.listdir(folder)) == len(paths) + 1
    return [int(path.rpartition("-")[2]) for path in paths]


@pytest.mark.parametrize("value", [1, [1, 2]], ids=["same shapes", "other shapes"])
@pytest.mark.parametrize(
    ("keep", "kept"), [(None, range(10)), (8, range(2, 10)), (5, range(5, 10))]
)
def test_a_run_deletes_only_its_own_checkpoints(keep, kept, value, script, tmp_path):
    script(keep=keep).save(tmp_path / "m", *range(10))
    script(value).save(tmp_path / "m", *range(20, 27))
    assert steps_in(tmp_path) == [*kept, *range(22, 27)]


@pytest.mark.parametrize(
    ("keep", "restored", "expected"),
    [(2, 3, [5, 6]), (2, 2, [2, 3, 5, 6]), (None, 3, [1, 2, 3, 5, 6])],
    ids=["resumed", "branched from an older one", "all were to be kept"],
)
def test_a_resumed_run_goes_on_counting(keep, restored, expected, script, tmp_path):
    script(keep=keep).save(tmp_path / "m", 1, 2, 3)
    script(keep=2).restore(tmp_path / f"m-{restored}").save(tmp_path / "m", 4, 5, 6)
    assert steps_in(tmp_path) == expected


def test_one_saver_counts_across_its_sessions(script, local_session, tmp_path):
    run = script(keep=2)
    for step in range(5):
        run.saver.save(local_session(graph=run.w.graph, devices=[NUMPY]), tmp_path / "m", step)
    assert steps_in(tmp_path) == [3, 4]


def test_a_run_is_resumed_from_whichever_prefix_it_saved_last(script, tmp_path):
    for step in range(5):
        run = script(keep=1)
        if step:
            run.restore(df.train.latest_checkpoint(tmp_path))
        for prefix in ["m", "best"] if step % 2 == 0 else ["m"]:
            run.save(tmp_path / prefix, step)
    assert steps_in(tmp_path) == [4, 4]


def test_runs_that_start_from_one_checkpoint_stay_apart(script, tmp_path):
    (base,) = script(keep=1).save(tmp_path / "base", 0)
    for step in 1, 2:
        script(keep=1).restore(base).save(tmp_path / "tuned", step)
    assert steps_in(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize("is_first_release", [False, True])
def test_a_run_that_keeps_fewer_cannot_overwrite_and_then_delete(
    is_first_release, script, tmp_path
):
    script(1, keep=4).save(tmp_path / "m", *range(4))
    if is_first_release:
        entries = [{"name": f"m-{step}", "prefix": "m"} for step in range(4)]
        (tmp_path / "checkpoints.json").write_text(
            json.dumps({"version": 1, "checkpoints": entries})
        )
    with pytest.raises(REFUSED, match="chose to keep over 2"):
        script(2, keep=2).save(tmp_path / "m", 0)
    assert df.train.load_variable(tmp_path / "m-0", "w") == 1
    script([3, 3], keep=4).save(tmp_path / "m", *range(5))
    assert steps_in(tmp_path) == [1, 2, 3, 4]


def test_a_milestone_outlives_the_same_runs_other_saves(script, tmp_path):
    run = script(keep=1)
    df.train.Saver([run.w], max_to_keep=None).save(run.session, tmp_path / "m", 1)
    run.save(tmp_path / "m", 1, 2, 3)
    assert steps_in(tmp_path) == [1, 3]


def test_only_a_rerun_overwrites_what_was_to_be_kept(script, tmp_path):
    (path,) = script(1, keep=None).save(tmp_path / "m", 1)
    for other in script([2, 2], keep=None), script(2):
        with pytest.raises(REFUSED, match="chose to keep every checkpoint"):
            other.save(tmp_path / "m", 1)
    assert df.train.load_variable(path, "w") == 1
    script(3, keep=None).save(tmp_path / "m", 1)
    assert df.train.load_variable(path, "w") == 3


@pytest.mark.parametrize("prefixes", ["aaaa", "abcd"])
def test_saves_at_once_are_each_listed_and_their_own(prefixes, script, tmp_path):
    runs = [script(number, keep=3) for number in range(4)]

    def save(number):
        return runs[number].save(tmp_path / prefixes[number], *range(number, 32, 4))[-3:]

    with ThreadPoolExecutor(4) as pool:
        saved = list(pool.map(save, range(4)))
    assert sorted(steps_in(tmp_path)) == list(range(20, 32))
    assert [{float(df.train.load_variable(x, "w")) for x in own} for own in saved] == [
        {number} for number in range(4)
    ]


def test_a_path_that_a_simultaneous_script_saved_is_refused(script, tmp_path):
    code = (
        "import sys, numpy as np; from pathlib import Path\n"
        "from dataflow.train import checkpoints as c, retention\n"
        "c.write(Path(sys.argv[1]), 'm', c.Contents({'w': np.float32(7)}), 5, retention.Run())\n"
        "print(flush=True); sys.stdin.read()"
    )
    path, earlier = tmp_path / "m", script()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as other:
        assert other.stdout.readline()
        with pytest.raises(REFUSED, match=f"process {other.pid} saved it"):
            script().save(path)
    with pytest.raises(REFUSED, match="ran beside this one"):
        earlier.save(path)
    assert df.train.load_variable(path, "w") == 7
    script(1).save(path)
    assert df.train.load_variable(path, "w") == 1


def test_a_run_that_owns_its_prefix_refuses_to_share_it(tmp_path):
    contents, runs = checkpoints.Contents({"w": np.ones(1)}), [Run(True), Run(True)]
    for step in 1, 2:
        checkpoints.write(tmp_path / f"fit-{step}", "fit", contents, 1, runs[0])
    with pytest.raises(REFUSED, match="another run has since saved fit-2"):
        checkpoints.write(tmp_path / "fit-3", "fit", contents, 1, runs[1])
    assert steps_in(tmp_path) == [2]


def save_weights(run, folder):
    with run.w.graph.as_default():
        model = df.Sequential([df.Input([1]), df.layers.Dense(1)])
        model.save_weights(folder / "weights", session=run.session)


WRITERS = {
    "m.safetensors": lambda run, folder: run.save(folder / "m"),
    "checkpoints.json": lambda run, folder: run.save(folder / "m"),
    "weights": save_weights,
    "m.onnx": lambda run, folder: df.onnx.export(
        run.session, {"x": run.x}, {"y": run.y}, folder / "m.onnx"
    ),
    "saved_model.safetensors": lambda run, folder: df.saved_model.save(
        run.session, folder, {"x": run.x}, {"y": run.y}
    ),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_files_mode_and_the_link_to_it_are_kept(name, mode, script, tmp_path):
    link, real = tmp_path / "folder" / name, tmp_path / "elsewhere" / "real"
    link.parent.mkdir()
    link.symlink_to(Path("..", "elsewhere", "real"))
    WRITERS[name](script(1), link.parent)
    (plain := tmp_path / "plain").touch()
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(mode)
    if os.getuid() == 0:
        os.chown(real, 12, 34)
    before, contents = real.stat(), real.read_bytes()

    WRITERS[name](script(2), link.parent)

    after = real.stat()
    assert link.is_symlink() and real.read_bytes() != contents
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, *before[4:6])
    assert os.listdir(real.parent) == ["real"]


def test_write_file_keeps_the_mode(script, tmp_path):
    (file := tmp_path / "file").touch(0o600)
    run = script()
    with run.w.graph.as_default():
        run.session.run(df.write_file(str(file), "new"))
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode)) == ("new", 0o600)


def test_a_private_files_draft_is_private_and_a_failure_keeps_the_file(tmp_path):
    (file := tmp_path / "file").write_text("old")
    file.chmod(0o600)
    with pytest.raises(KeyError), writing.replacing(file) as draft:
        draft.write_text("new")
        assert stat.S_IMODE(draft.stat().st_mode) == 0o600
        raise KeyError
    assert file.read_text() == "old" and os.listdir(tmp_path) == ["file"]


def test_a_read_only_file_is_not_replaced(script, tmp_path, monkeypatch):
    (path,) = script(1).save(tmp_path / "m")
    os.chmod(path + ".safetensors", 0o444)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anything
    with pytest.raises(df.errors.UnavailableError, match="read-only"):
        script(2).save(path)
    assert df.train.load_variable(path, "w") == 1


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []
    reader = threading.Thread(target=lambda: read.append(pipe.read_bytes()), daemon=True)
    reader.start()
    checkpoints.write_alone(pipe, checkpoints.Contents({"w": np.ones(2)}))
    reader.join(30)
    assert pipe.is_fifo() and safetensors.numpy.load(read[0])["w"].tolist() == [1, 1]


def archive(member):
    def write(path):
        with zipfile.ZipFile(path, "w") as file:
            file.writestr(member, "{}")

    return write


def tensorflows(path):
    path.write_bytes(bytes(16))
    path.with_name(path.name + ".index").touch()


def npz(path):
    with path.open("wb") as file:
        np.savez(file, w=np.ones(2))


OTHERS = {
    "HDF5 file, such as Keras's": lambda path: h5py.File(path, "w").close(),
    "safetensors file that another program": lambda path: safetensors.numpy.save_file(
        {"w": np.ones(2)}, path, {"format": "pt"}
    ),
    "a .keras file": archive("metadata.json"),
    "PyTorch zip": archive("model/data.pkl"),
    "NumPy .npz": npz,
    "pickle": lambda path: path.write_bytes(pickle.dumps({"w": 1})),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "web page": lambda path: path.write_text("<!DOCTYPE html><html></html>"),
    "TensorFlow checkpoint": tensorflows,
}


@pytest.mark.parametrize("kind", OTHERS)
def test_another_programs_file_is_called_what_it_is(kind, script, tmp_path):
    OTHERS[kind](file := tmp_path / "file")
    for read in script().restore, df.train.list_variables, df.saved_model.load:
        with pytest.raises(df.errors.DataLossError, match=kind) as caught:
            read(file)
        assert "damaged" not in str(caught.value)
    with pytest.raises(df.errors.DataLossError, match=", not an ONNX model"):
        df.onnx.load(file)


def test_our_own_files_are_told_apart(script, tmp_path):
    run = script()
    WRITERS["saved_model.safetensors"](run, tmp_path)
    df.onnx.export(run.session, {"x": run.x}, {"y": run.y}, tmp_path / "m.onnx")
    with pytest.raises(df.errors.NotFoundError, match="is a saved model"):
        run.restore(tmp_path / "saved_model.safetensors")
    with pytest.raises(df.errors.DataLossError, match="is an ONNX model"):
        run.restore(tmp_path / "m.onnx")
    with pytest.raises(df.errors.DataLossError, match="is a checkpoint"):
        df.saved_model.load(run.save(tmp_path / "m")[0] + ".safetensors")


def exhausted(*_):
    raise MemoryError


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("where", ["gathering", "writing"])
def test_too_little_memory_to_save_is_named(name, where, script, tmp_path, monkeypatch):
    run = script()
    if where == "gathering":
        for method in "_read_variables", "_copy_from_variables":
            monkeypatch.setattr(run.session, method, exhausted)
    else:
        monkeypatch.setattr(writing.system, "sync", exhausted)
    with pytest.raises(df.errors.ResourceExhaustedError, match="too little memory to save"):
        WRITERS[name](run, tmp_path)
    assert os.listdir(tmp_path) == []


def test_too_little_memory_to_restore_is_named(script, tmp_path, monkeypatch):
    run = script()
    (path,) = run.save(tmp_path / "m")
    monkeypatch.setattr(run.session, "_assign_variables", exhausted)
    with pytest.raises(df.errors.ResourceExhaustedError, match="too little memory"):
        run.restore(path)
