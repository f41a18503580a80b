"""All that the page can ask. The server answers when asked, and a report holds the answers."""

from __future__ import annotations

import json
import time
from typing import Any

import msgspec

from dataflow.errors import NotFoundError
from placement.dashboard import analysis
from placement.dashboard.reader import Logs, Run
from placement.explain import exports, trace
from placement.explain.findings import findings

# The questions that are about one plan.
ABOUT_A_PLAN = ("plan", "analysis", "kernels", "trace", "dot", "graphml")
_LIVE_SECONDS = 15


def answer(logs: Logs, question: str, run_name: str = "", plan_id: str = "") -> str:
    """JSON text, except for "dot" and "graphml"."""
    if question == "runs":
        return as_json([listing(run) for run in logs.runs()])
    if question not in ("curves", *ABOUT_A_PLAN):
        raise NotFoundError(f"There is nothing at /api/{question}.")
    run = logs.run(run_name)
    if question == "curves":
        return as_json({"scalars": run.curves, "seconds": {x.id: x.seconds for x in run.plans}})
    log = run.plan(plan_id)
    if question == "kernels":
        return as_json(logs.kernels(log))
    text, plan = logs.described(log)
    if question == "plan":
        return text
    if question in ("dot", "graphml"):
        return exports.dot(plan) if question == "dot" else exports.graphml(plan)
    predicted, measured = trace.predicted(plan), analysis.measured(plan, log.timings)
    if question == "trace":
        traces = {"Predicted": predicted} | ({"Measured": measured} if measured else {})
        return exports.chrome_trace(plan, traces)
    diverged = analysis.divergences(run.curves)
    return as_json(
        {
            "predicted": predicted,
            "measured": measured,
            "titles": plan.titles,
            "cuts": [(a.name, b.name, moved) for a, b, moved in trace.edges(plan) if moved],
            "findings": findings(plan, measured or predicted, log.usage.seconds, diverged),
        }
    )


def listing(run: Run) -> dict[str, Any]:
    state = "finished"
    if unended := [journal.updated for journal in run.journals if not journal.ended]:
        if time.time() - max(unended) < _LIVE_SECONDS:
            state = "live"
        elif not run.journals[-1].ended:
            state = "quiet"
    # A reader may catch a live writer in the middle of a line.
    problems = [
        problem
        for journal in run.journals
        for problem in journal.problems
        if journal.ended or time.time() - journal.updated > 1 or "last record" not in problem
    ]
    started = {journal.path: journal.started for journal in run.journals}
    return {
        "name": run.name,
        "updated": run.updated,
        "state": state,
        "problems": problems,
        "plans": [
            {
                "id": plan.id,
                "label": plan.usage.label,
                "started": started[plan.journal],
                "runs": plan.usage.runs,
                "seconds": plan.usage.seconds,
                "timed": bool(plan.timings),
            }
            for plan in run.plans
        ],
    }


def as_json(value: Any) -> str:
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))
