"""How long anything that does not answer is waited for."""

from __future__ import annotations

import math
import os

from dataflow.errors import BadValueError


def patience() -> float:
    """The seconds for which a process may stay stopped, or a host or a GPU silent."""
    text = os.environ.get("DATAFLOW_PATIENCE", "").strip() or "20"
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise BadValueError(f"DATAFLOW_PATIENCE is a positive number of seconds, not {text!r}.")
