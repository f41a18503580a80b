"""`df.torch.function` runs on threads here, so that these tests start no Ray."""

import gc

import pytest
import torch

from dataflow.torch.state import store
from workers.driver.hosting import Hosting, OnThreads
from workers.session import Session

# Several processes run the tests.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def on_threads(monkeypatch):
    """Each test has Sessions of its own, and the same random numbers."""
    monkeypatch.setattr(Session, "_hosting", OnThreads)
    torch.manual_seed(0)
    yield
    for each in list(store._STORES.values()):
        each.session.close()


@pytest.fixture(scope="module")
def small_heap():
    """Looking for aliases reads every object, and earlier files' tests leave millions."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def on_ray(on_threads, monkeypatch):
    """For a test that needs worker processes."""
    monkeypatch.setattr(Session, "_hosting", Hosting)
