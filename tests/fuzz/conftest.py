import pytest


@pytest.fixture(autouse=True)
def unsynced(monkeypatch):
    """Thousands of files are saved here, and none need outlive a crash."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
