"""The dashboard as one file, which holds its code, its libraries and its data."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

from dataflow.errors import DataflowError, NotFoundError
from placement.dashboard.answers import ABOUT_A_PLAN, answer, as_json, listing
from placement.dashboard.page import MEDIA_TYPES, page
from placement.dashboard.reader import Logs

PLANS_PER_RUN = 8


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
        for question, plan in [("curves", ""), *asked]:
            try:
                given = {"text": answer(logs, question, run["name"], plan)}
            except DataflowError as error:
                given = {"error": str(error)}
            answers[f"{question}/{plan}/{run['name']}"] = given
    answers["runs//"] = {"text": as_json(runs)}
    return page(_embedded, logs.root.name, answers)


def _embedded(name: str, path: Path) -> str:
    return f"data:{MEDIA_TYPES[path.suffix]};base64,{base64.b64encode(path.read_bytes()).decode()}"
