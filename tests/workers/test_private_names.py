"""Each library's private names are used in one module, and its version has an upper bound."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FENCES = {
    "ray": (
        "workers/cluster/ray_internals.py",
        r"\bray(\.\w+)*\._[a-z]|from ray[\w.]* import (\(\s*)?(\w+,\s+)*_[a-z]|\b_temp_dir\b",
    ),
    "pyopencl": (
        "workers/backends/pyopencl_internals.py",
        r"\b(pyopencl|cl)(\.\w+)*\.(_[a-z]|invoker)"
        r"|from pyopencl[\w.]* import (\(\s*)?(\w+,\s+)*(_[a-z]|invoker)",
    ),
}


@pytest.mark.parametrize("library", FENCES)
def test_one_module_uses_its_private_names(library):
    module, private = FENCES[library]
    sources = [
        x for top in ("dataflow", "placement", "workers") for x in ROOT.glob(f"{top}/**/*.py")
    ]
    assert [x for x in sources if re.search(private, x.read_text("utf-8"))] == [ROOT / module]


@pytest.mark.parametrize("library", FENCES)
def test_its_version_is_bounded(library):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert any(re.fullmatch(f"{library}>=.+,<.+", x) for x in project["dependencies"])
