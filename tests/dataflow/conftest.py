import pytest

from tests.dataflow.oracle import Oracle


@pytest.fixture
def run(graph):
    """Runs the test's graph on the NumPy evaluator, keeping its variables between runs."""
    return Oracle(graph).run
