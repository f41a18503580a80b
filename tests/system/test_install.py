"""The manual's first examples run from an installed package, far from the checkout.

These tests use the package registry.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("dataflow", "placement", "workers")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A folder with a git repository of the sources as they are now, and an empty environment."""
    folder = tmp_path_factory.mktemp("install") / "my prøjects"
    source = folder / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package)
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, source)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (
        ["init"],
        ["add", "."],
        [*identity, "commit", "--no-gpg-sign", "-m", "Sources"],
    ):
        run("git", *arguments, cwd=source)
    run(sys.executable, "-m", "venv", "environment", cwd=folder)
    return folder


def wheel(place):
    run(sys.executable, "-m", "build", "--outdir", "built", "source", cwd=place)
    (built,) = place.glob("built/*.whl")
    return str(built)


def git_url(place):
    return f"git+{(place / 'source').as_uri()}"


def output_of_example(page, place, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    (tmp_path / "example.py").write_text(examples[0] + "print(df.__file__)", "utf-8")
    *lines, module = run(place / "environment/bin/python", "example.py", cwd=tmp_path).splitlines()
    assert Path(module).is_relative_to(place / "environment")
    return lines


@pytest.mark.parametrize("requirement", [wheel, pytest.param(git_url, marks=pytest.mark.long)])
def test_the_examples_run(requirement, place, tmp_path):
    python = place / "environment/bin/python"
    run(python, "-m", "pip", "uninstall", "--yes", "dataflow-cl", "torch", cwd=place)
    run(python, "-m", "pip", "install", "--no-compile", requirement(place), cwd=place)

    loss, explanation, *_ = output_of_example("docs/graphs.md", place, tmp_path)

    assert float(loss.removeprefix("loss ")) < 0.1
    assert "'dense/MatMul' (example.py:" in explanation
    assert "PU:0" in run(python.with_name("dataflow"), "devices", cwd=tmp_path)

    torch = f"torch=={version('torch').partition('+')[0]}"
    run(python, "-m", "pip", "install", "--no-compile", torch, cwd=place)

    loss, accuracy = output_of_example("README.md", place, tmp_path)

    assert float(loss.removeprefix("loss ")) < 0.1
    assert accuracy == "accuracy 1.0"
