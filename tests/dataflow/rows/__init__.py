"""The op table. Each module here but `row` lists the `ROWS` of one area.

A module may also list `ELSEWHERE`, for ops that no row can express (they keep state, or read
files): it maps the path of a test file to the public names that it tests.

DATAFLOW_ROWS, a regular expression, keeps the rows whose "area/name" it is found in, and tries
those on OpenCL in full: every gradient, under both schedules.
"""

import os
import pkgutil
import re
from importlib import import_module

import pytest

from tests.dataflow.rows.row import derivatives

__all__ = ["AREAS", "CHOSEN", "ROWS", "batches", "derivatives"]

AREAS = {
    module.name: import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
    if module.name != "row"
}
ROWS = [row for area in AREAS.values() for row in area.ROWS]
CHOSEN = os.environ.get("DATAFLOW_ROWS")


def batches(size):
    """The chosen rows as pytest parameters, a few at a time, so that they share a run."""
    found = []
    for name, area in AREAS.items():
        rows = [row for row in area.ROWS if re.search(CHOSEN or "", f"{name}/{row}")]
        starts = range(0, len(rows), size)
        found += [pytest.param(rows[i : i + size], id=f"{name}-{i // size}") for i in starts]
    return found
