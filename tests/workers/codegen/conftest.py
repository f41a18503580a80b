import math

import pytest


@pytest.fixture(autouse=True)
def _each_case_has_its_own_functions(monkeypatch):
    """A test's many cases are one plan, whose products would otherwise share functions."""
    monkeypatch.setattr("workers.codegen.functions._MANY_PRODUCTS", math.inf)
