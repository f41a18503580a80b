"""A checkpoint restores exactly what was saved, or else nothing."""

import json
import shutil
import struct

import numpy as np
import pytest
from hypothesis import example, given

import dataflow as df
from tests.formats import programs, rewriting
from tests.formats.programs import NUMPY, VERSION_1
from tests.fuzz.harness import REFUSED, attempt, capped, damaged_bytes, damaged_json, fuzzed

FILE = VERSION_1 / "checkpoints" / "model-4.safetensors"
WHOLE = FILE.read_bytes()
TENSORS, MANIFEST = rewriting.opened(FILE)
START = 8 + struct.unpack_from("<Q", WHOLE)[0]
INDEX = (FILE.parent / "checkpoints.json").read_bytes()


def with_header(text):
    return struct.pack("<Q", len(text)) + text.encode() + WHOLE[START:]


def with_metadata(text, tensors=TENSORS, manifest=MANIFEST):
    return rewriting.sealed(tensors, json.dumps(manifest | {"metadata": text}))


DAMAGED = damaged_bytes(WHOLE) | damaged_json(json.loads(WHOLE[8:START])).map(with_header)
# Their checksums are right.
MISWRITTEN = damaged_json(MANIFEST | {"metadata": "null"}).map(
    lambda text: rewriting.sealed(TENSORS, text)
) | damaged_json(MANIFEST["metadata"]).map(with_metadata)


@pytest.mark.parametrize("files", [DAMAGED, MISWRITTEN], ids=["damaged", "miswritten"])
def test_restoring(files, local_session, tmp_path):
    programs.Training()
    saver, session = df.train.Saver(), local_session(devices=[NUMPY])
    file, start = tmp_path / FILE.name, saver.save(session, tmp_path / "start")

    def state():
        return rewriting.opened(saver.save(session, tmp_path / "now") + ".safetensors")

    before = state()

    @fuzzed(50)
    @given(files)
    @example(with_metadata("{"))
    @example(rewriting.sealed(TENSORS, MANIFEST | {"random_runs": {"random_uniform": 2**63}}))
    def check(data):
        file.write_bytes(data)
        attempt(df.train.list_variables, file)
        if attempt(saver.restore, session, file) is REFUSED:
            np.testing.assert_equal(state(), before)
            return
        tensors, manifest = state()
        saver.restore(session, start)
        np.testing.assert_equal(tensors, TENSORS)
        assert files is MISWRITTEN or manifest == MANIFEST | {"metadata": None}

    check()


def test_too_little_memory_is_named(tmp_path):
    file, size = tmp_path / "model.safetensors", 1 << 30
    header = json.loads(WHOLE[8:START])
    entry = {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}
    text = json.dumps({"__metadata__": header["__metadata__"], "w": entry}).encode()
    with file.open("wb") as sparse:
        sparse.write(struct.pack("<Q", len(text)) + text)
        sparse.truncate(sparse.tell() + size)
    with capped(size // 2), pytest.raises(df.errors.ResourceExhaustedError, match="little memory"):
        df.train.load_variable(file, "w")
    file.unlink()


def test_an_index_leads_nowhere_but_to_its_folder_s_checkpoints(local_session, tmp_path):
    saver = df.train.Saver([df.Variable(0)], max_to_keep=1)
    session, folder = local_session(devices=[NUMPY]), tmp_path / "folder"
    outside = shutil.copy(FILE, tmp_path / "model-2.safetensors")
    folder.mkdir()

    @fuzzed(40)
    @given(damaged_bytes(INDEX, [b"../"]) | damaged_json(json.loads(INDEX)).map(str.encode))
    @example(INDEX.replace(b"model-2", rb"a\u0000"))
    @example(INDEX.replace(b"model-2", b"../model-2"))
    def check(data):
        shutil.copy(FILE, folder)
        (folder / "checkpoints.json").write_bytes(data)
        latest = attempt(df.train.latest_checkpoint, folder)
        assert latest in (REFUSED, None, str(folder / "model-4"), str(folder / "model-9"))
        saved = attempt(saver.save, session, folder / "model", 9)
        assert (saved is REFUSED) == (latest is REFUSED)
        assert saved is REFUSED or df.train.latest_checkpoint(folder) == saved
        assert outside.exists()

    check()


class Beginning(programs.Counter):
    has_begun = False

    def on_epoch_begin(self, epoch, logs=None):
        self.has_begun = True


def test_resuming_a_fit(tmp_path):
    folder = shutil.copytree(VERSION_1 / "fit", tmp_path / "fit")
    file = folder / "fit-4.safetensors"
    tensors, manifest = rewriting.opened(file)
    index = (folder / "checkpoints.json").read_bytes()

    @fuzzed(10)
    @given(damaged_json(manifest["metadata"]))
    @example(json.dumps(manifest["metadata"]).replace('"state": [', '"state": [0, '))
    def check(text):
        file.write_bytes(with_metadata(text, tensors, manifest))
        (folder / "checkpoints.json").write_bytes(index)
        first = model.get_weights()
        if attempt(programs.fit, model, folder, counter := Beginning()) is REFUSED:
            assert counter.has_begun or all(map(np.array_equal, model.get_weights(), first))

    with programs.models_on_numpy():
        model = programs.classifier()
        check()
