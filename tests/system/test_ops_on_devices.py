"""Every op and its first two gradients on OpenCL, under both schedules, against NumPy."""

import numpy as np
import pytest

from tests.dataflow.oracle import Oracle
from tests.dataflow.rows import ROWS, derivatives

# Rows share a plan, and so a compilation, in batches.
BATCHES = [ROWS[start : start + 16] for start in range(0, len(ROWS), 16)]


@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
@pytest.mark.parametrize("rows", BATCHES, ids=lambda rows: f"{rows[0]} to {rows[-1]}")
def test_ops_agree_with_numpy(rows, schedule, local_session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_SCHEDULE", schedule)
    fetches, feeds = {}, {}
    for row in rows:
        result, its_feeds = row.built()
        fetches[row.name] = [result, *derivatives(result, its_feeds)]
        feeds |= its_feeds
    session = local_session(devices=1)
    assert session.devices[0].driver != "numpy"

    actual, expected = session.run(fetches, feeds), Oracle().run(fetches, feeds)

    for name in fetches:
        for ours, theirs in zip(actual[name], expected[name], strict=True):
            np.testing.assert_allclose(
                ours, theirs, rtol=1e-4, atol=1e-5, err_msg=name, strict=True
            )
