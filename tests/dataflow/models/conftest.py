import pytest

import dataflow as df
from workers import session


@pytest.fixture(autouse=True)
def opened(monkeypatch, local_session):
    """Functions and Models get Sessions on threads and NumPy. It lists each one's arguments."""
    listed = []

    def open_session(devices=None, **arguments):
        listed.append({"devices": devices, **arguments})
        count = 1 if devices is None else devices
        return local_session(devices=[df.LogicalDevice("CPU", driver="numpy")] * count, **arguments)

    # `df` keeps what it first finds, so it is patched before the module.
    monkeypatch.setattr(df, "Session", open_session)
    monkeypatch.setattr(session, "Session", open_session)
    return listed
