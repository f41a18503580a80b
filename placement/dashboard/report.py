"""The dashboard as one file, which holds its code, its libraries and its data."""

from __future__ import annotations

import base64
import gzip
from pathlib import Path
from typing import Any

from dataflow.errors import DataflowError, NotFoundError
from placement.dashboard.answers import ABOUT_A_PLAN, ABOUT_A_RUN, answer, as_json, listing
from placement.dashboard.page import MEDIA_TYPES, page
from placement.dashboard.reader import Logs

PLANS_PER_RUN = 8
# It is most of a small report, and the page loads it by hand, so it can unpack it first.
_PACKED_LIBRARY = "library/plotly.js"


def report(logs: Logs) -> str:
    runs = [listing(run) for run in logs.runs()]
    if not runs:
        raise NotFoundError(
            f"There is no run under {logs.root}. Record one with df.Session(logdir=...)."
        )
    answers: dict[str, Any] = {}
    for run in runs:
        run["plans"] = run["plans"][:PLANS_PER_RUN]
        run["state"] = "finished" if run["state"] == "finished" else "unfinished"
        asked = [(question, plan["id"]) for plan in run["plans"] for question in ABOUT_A_PLAN]
        for question, plan in [*((x, "") for x in ABOUT_A_RUN), *asked]:
            try:
                given = {
                    "gzip": _packed(
                        answer(logs, question, run["name"], plan).encode(errors="replace")
                    )
                }
            except DataflowError as error:
                given = {"error": str(error)}
            answers[f"{question}/{plan}/{run['name']}"] = given
    answers["runs//"] = {"gzip": _packed(as_json(runs).encode())}
    return page(_embedded, logs.root.name, answers)


def _packed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 6, mtime=0)).decode()


def _embedded(name: str, path: Path) -> str:
    if name == _PACKED_LIBRARY:
        return f"data:application/gzip;base64,{_packed(path.read_bytes())}"
    return f"data:{MEDIA_TYPES[path.suffix]};base64,{base64.b64encode(path.read_bytes()).decode()}"
