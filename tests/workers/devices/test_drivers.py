"""Where drivers are looked for, and what is done for those that dislike their place."""

import os
import platform
import shutil
from pathlib import Path

import pytest

from workers.devices import folders, libraries, listing, survey


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    monkeypatch.setattr(listing, "_remembered", {})
    monkeypatch.setenv("DATAFLOW_CACHE_DIR", str(tmp_path / "cache"))
    for name in "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "OPENCL_VENDOR_PATH":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel's driver is for x86-64")
def test_intels_driver_works_from_a_folder_with_a_space(monkeypatch, tmp_path):
    installed, moved = Path(libraries._intels()[0]), tmp_path / "my prøject"
    moved.mkdir()
    for file in set(installed.parent.iterdir()) - {installed}:
        (moved / file.name).symlink_to(file)
    folders._duplicate(installed, moved / installed.name)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(moved / installed.name))
    found = survey.survey()
    shutil.rmtree(tmp_path)
    assert [x.driver for x in found.hardware] == ["intel"], found.passed_over


def test_a_stand_in_is_copied_across_filesystems_and_mended(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    (home := tmp_path / "a b").mkdir()
    for name in "libintelocl.so", "cl.cfg", "libother.so":
        (home / name).write_text(name)
    monkeypatch.setattr(os, "link", refuse)
    stand_in = Path(folders.loadable(str(home / "libintelocl.so")))
    stand_in.with_name("cl.cfg").unlink()
    assert folders.loadable(str(home / "libintelocl.so")) == str(stand_in)
    assert " " not in str(stand_in.resolve()) and stand_in.read_text() == "libintelocl.so"
    assert stand_in.with_name("cl.cfg").read_text() == "cl.cfg"
    assert folders.loadable(str(home / "libother.so")) == str(home / "libother.so")


def test_a_folder_that_others_may_write_holds_no_code(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "cache/pocl").mkdir(parents=True)
    (tmp_path / "cache/pocl").chmod(0o777)
    (tmp_path / "file").touch()
    folders.give_pocl_a_cache(environment := {"HOME": str(tmp_path / "file")})
    assert environment["POCL_CACHE_DIR"] == str(tmp_path / f"dataflow-pocl-{os.getuid()}")


def test_intels_wheel_is_found_outside_the_prefix(monkeypatch, tmp_path):
    record = tmp_path / "user/lib/python/site-packages/intel_opencl_rt-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: intel-opencl-rt\nVersion: 1\n")
    (record / "RECORD").write_text("../../libintelocl.so,,\n")
    (library := tmp_path / "user/lib/libintelocl.so").touch()
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    assert str(library) in libraries.candidates()


def test_the_loaders_variables_mean_what_they_do_to_it(monkeypatch, tmp_path):
    for folder in "vendors", "here":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.icd").write_text(f"lib{folder}.so\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENCL_VENDOR_PATH", str(tmp_path / "vendors"))
    assert libraries.candidates()[0] == "libvendors.so"
    meanings = {"a.icd": "vendors", "here/a.icd": "here", "here": "here", "libx.so": "x"}
    for chosen, meant in meanings.items():
        monkeypatch.setenv("OCL_ICD_VENDORS", chosen)
        assert libraries.candidates() == [f"lib{meant}.so"]
