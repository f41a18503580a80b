"""A plan as a notebook shows it: plain HTML, with no script and nothing to install."""

from __future__ import annotations

from pathlib import Path

import jinja2

from placement.explain.described import Described
from placement.explain.exports import COLOURS
from placement.explain.findings import findings
from placement.explain.profile import Profile
from placement.explain.reasons import duration
from placement.explain.trace import predicted
from placement.explain.words import size

# A notebook keeps all of its output in its file.
_OPS = 300
_NARROWEST_BAR = 0.001


def as_html(plan: Described) -> str:
    whole = plan.predicted_seconds or 1.0
    bars: dict[int, list[tuple[float, float, str]]] = {x: [] for x in range(len(plan.devices))}
    for program in plan.programs:
        drawn = 0.0
        for step, title in zip(program.steps, plan.titles[program.device], strict=True):
            start, end = step.start / whole, step.end / whole
            if end > drawn + _NARROWEST_BAR:
                label = f"{title or step.kind}: {duration(step.end - step.start)}"
                bars[program.device].append((start, max(end - start, _NARROWEST_BAR), label))
                drawn = end
    working = [op for op in plan.ops if op.reason.kind not in ("merged", "no_work")]
    text = Path(__file__).with_suffix(".html").read_text("utf-8")
    return jinja2.Template(text, autoescape=True, undefined=jinja2.StrictUndefined).render(
        plan=plan,
        bars=bars,
        ops=working[:_OPS],
        left_out=len(working[_OPS:]),
        findings=findings(Profile(plan, [predicted(plan)])),
        colours=COLOURS,
        duration=duration,
        size=size,
    )
