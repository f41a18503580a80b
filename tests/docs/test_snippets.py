"""Every Python snippet of the manual runs, in its page's order."""

import inspect

import numpy as np
import pytest

import dataflow as df
from tests.docs import settings
from tests.docs.pages import blocks, stem, with_blocks
from workers import session


@pytest.fixture(autouse=True)
def on_threads(monkeypatch, local_session):
    """A count of devices gives NumPy devices on threads, which start no Ray and compile nothing."""

    def open_session(devices=None, **arguments):
        if not isinstance(devices, list):
            devices = [df.LogicalDevice("CPU", driver="numpy")] * (devices or 1)
        return local_session(devices=devices, **arguments)

    # `df` keeps what it first finds, so it is patched before the module.
    monkeypatch.setattr(df, "Session", open_session)
    monkeypatch.setattr(session, "Session", open_session)


def nothing():
    yield {}


@pytest.mark.parametrize("page", with_blocks("python"), ids=stem)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    df.set_random_seed(0)
    setting = getattr(settings, f"{stem(page)}_page", nothing)()
    namespace = {"__name__": "snippet", "df": df, "np": np, **next(setting)}
    for block in blocks(page, "python"):
        # The padding makes a traceback give the page's own line.
        exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), namespace)
    with pytest.raises(StopIteration):
        setting.send(namespace)


def test_every_setting_has_its_page():
    named = {name for name, _ in inspect.getmembers(settings, inspect.isgeneratorfunction)}
    assert named <= {f"{stem(page)}_page" for page in with_blocks("python")}
