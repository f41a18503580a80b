import shutil

import pytest

from tests.formats import programs


@pytest.fixture
def kept(tmp_path):
    """A copy of version 1's files."""
    return shutil.copytree(programs.VERSION_1, tmp_path / "kept")
