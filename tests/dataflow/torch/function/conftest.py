from types import SimpleNamespace

import pytest

from dataflow.torch.state.store import Store


@pytest.fixture
def copies(monkeypatch):
    """The names of the Variables that have been copied to the script, and from it."""
    seen = SimpleNamespace(read=[], write=[])

    def note(name):
        original = getattr(Store, name)

        def noted(store, arrays):
            getattr(seen, name).extend(cell.variable.op.name for cell in arrays)
            original(store, arrays)

        monkeypatch.setattr(Store, name, noted)

    note("read")
    note("write")
    seen.clear = lambda: (seen.read.clear(), seen.write.clear())
    return seen
