"""All that the page can ask. The server answers when asked, and a report holds the answers."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from typing import Any

import msgspec

from dataflow.errors import DataflowError, NotFoundError
from placement.dashboard import analysis
from placement.dashboard.causes import whole_run
from placement.dashboard.instructions import instruction_in
from placement.dashboard.reader import Logs, PlanLog, Run
from placement.explain import exports, trace
from placement.explain.crossings import crossings
from placement.explain.findings import findings
from placement.explain.profile import Profile
from placement.explain.words import collective_sentences

ABOUT_A_RUN = ("curves", "time")
ABOUT_A_PLAN = ("plan", "analysis", "kernels", "trace", "dot", "graphml")
_LIVE_SECONDS = 15


def answer(logs: Logs, question: str, run_name: str = "", plan_id: str = "") -> str:
    """JSON text, except for "dot" and "graphml"."""
    if question == "runs":
        return as_json([listing(run) for run in logs.runs()])
    if question not in (*ABOUT_A_RUN, *ABOUT_A_PLAN):
        raise NotFoundError(f"There is nothing at /api/{question}.")
    run = logs.run(run_name)
    if question == "curves":
        return as_json({"scalars": run.curves, "seconds": {x.id: x.seconds for x in run.plans}})
    if question == "time":
        return as_json(whole_run(run))
    log = run.plan(plan_id)
    if question == "kernels":
        return as_json(logs.kernels(log))
    text, plan = logs.described(log)
    if question == "plan":
        return text
    if question in ("dot", "graphml"):
        return exports.dot(plan) if question == "dot" else exports.graphml(plan)
    predicted = Profile(plan, [trace.predicted(plan)])
    measured = analysis.measured(plan, log.timings)
    if question == "trace":
        profiles = {"Predicted": predicted, "Measured": measured}
        return exports.chrome_trace(plan, {name: x.typical for name, x in profiles.items() if x})
    return as_json(
        {
            "predicted": _figures(predicted),
            "measured": measured and _figures(measured),
            "titles": plan.titles,
            "crossings": crossings(plan),
            "collectives": list(collective_sentences(plan)),
            "instructions": _instructions(logs, log),
            "findings": findings(measured or predicted, log.usage.seconds),
        }
    )


def _figures(profile: Profile) -> dict[str, Any]:
    """One whole step, and under "medians" each figure over all the steps."""
    medians = {
        "samples": len(profile.traces),
        "steps": profile.steps,
        "transfers": profile.transfers,
        "ops": list(profile.ops.items()),
        "blocks": list(profile.blocks.items()),
        "shares": [share._asdict() for share in profile.shares],
    }
    return {**vars(profile.typical), "medians": medians}


def _instructions(logs: Logs, log: PlanLog) -> dict[int, list[str | None]]:
    """By device and step. Whoever asks for the kernels is told if their file is damaged."""
    with suppress(DataflowError):
        if (kernels := logs.kernels(log)) and any(used := [*map(instruction_in, kernels.sources)]):
            steps = kernels.steps.items()
            return {d: [None if x is None else used[x] for x in each] for d, each in steps}
    return {}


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
                "quartiles": plan.usage.quartiles,
                "timed": bool(plan.timings),
                "last_timed": plan.timings[-1].run if plan.timings else None,
            }
            for plan in run.plans
        ],
    }


def as_json(value: Any) -> str:
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))
