"""What slows a step or deserves a look, in plain words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from placement.dashboard.analysis import Trace
from placement.dashboard.described import Described, Op
from placement.dashboard.records import Point
from placement.reasons import duration

# Shares of a step. Below these, the noise of one timed step could be the whole story.
_NOTABLE = 0.05
_SERIOUS = 0.15
_MISPREDICTED = 1.5
_NEARLY_FULL = 0.85
_LISTED = 3


@dataclass(frozen=True)
class Finding:
    level: str  # "warning" or "note"
    text: str
    view: str  # where to see more
    op: str | None = None


def findings(
    plan: Described, trace: Trace, seconds: float | None, curves: Mapping[str, Sequence[Point]]
) -> list[Finding]:
    """Warnings first. `trace` is a measured step if there is one, and `seconds` a typical run."""
    found = [*_not_finite(curves), *_hints(plan), *_memory(plan)]
    found += [Finding("note", text, "ops") for text in plan.notes]
    if trace.seconds > 0:
        found += [
            *_waits(plan, trace),
            *_late_start(plan, trace),
            *_kernels(plan, trace),
            *_overheads(plan, trace),
        ]
    found += [*_unused(plan), *_prediction(plan, seconds)]
    return sorted(found, key=lambda finding: finding.level != "warning")


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _level(share: float) -> str:
    return "warning" if share >= _SERIOUS else "note"


def _not_finite(curves: Mapping[str, Sequence[Point]]) -> Iterator[Finding]:
    firsts = {
        tag: next((x for x in curve if x.mean is None), None) for tag, curve in curves.items()
    }
    for step, tag in sorted((x.step, tag) for tag, x in firsts.items() if x)[:_LISTED]:
        yield Finding("warning", f"{tag} was NaN or infinite by step {step:,}.", "curves")


def _hints(plan: Described) -> Iterator[Finding]:
    alike: dict[str, list[Op]] = {}
    for op in plan.ops:
        if op.reason.kind == "hint_overruled" and op.request:
            alike.setdefault(op.request.device, []).append(op)
    titles = {title for each in plan.titles.values() for title in each}
    for asked, ops in list(alike.items())[:_LISTED]:
        op = next((x for x in ops if x.name in titles), ops[0])
        text = f"{op.name} asked for {asked.removeprefix('/device:')}"
        text += f", but runs on {plan.where(op)}."
        if ops[1:]:
            text += f" The same hint gave way for {len(ops) - 1} more."
        yield Finding("warning", text, "graph", op.name)


def _memory(plan: Described) -> Iterator[Finding]:
    for device in plan.devices:
        if device.peak_bytes > _NEARLY_FULL * device.memory_limit > 0:
            text = (
                f"{device.short_name} is nearly full: the plan takes {size(device.peak_bytes)} "
                f"of its {size(device.memory_limit)}."
            )
            yield Finding("warning", text, "memory")


def _waits(plan: Described, trace: Trace) -> Iterator[Finding]:
    sources = {x.edge: x.source for x in plan.transfers}
    worst = []
    for program in plan.programs:
        waits: dict[tuple[str | None, int | None], float] = defaultdict(float)
        spans = trace.steps[program.device]
        free = _first_start(trace)
        for step, (start, end) in zip(program.steps, spans, strict=True):
            source = None if step.edge is None else sources.get(step.edge)
            if step.kind == "receive" and source is not None:
                waits[step.ops[0] if step.ops else None, source] += max(start - free, 0.0)
            free = end
        if waits:
            cause = max(waits, key=waits.__getitem__)
            worst.append((sum(waits.values()), waits[cause], program.device, *cause))
    for total, longest, device, op, source in sorted(worst, key=lambda x: -x[0])[:_LISTED]:
        if (share := total / trace.seconds) < _NOTABLE:
            continue
        sender = plan.place(source)
        what = f"{_in_words(plan, op)} from {sender}" if op else f"{sender} to finish"
        text = f"{plan.place(device)} waits {share:.0%} of the step"
        text += f" for {what}." if longest > 0.8 * total else f". Its longest wait is for {what}."
        yield Finding(_level(share), text, "timeline", op)


def _first_start(trace: Trace) -> float:
    return min((spans[0][0] for spans in trace.steps.values() if spans), default=0.0)


def _late_start(plan: Described, trace: Trace) -> Iterator[Finding]:
    """A device that begins by awaiting another is among the waits instead."""
    between = {x.edge for x in plan.transfers if x.source is not None}
    starts = [
        (trace.steps[x.device][0][0], x.device)
        for x in plan.programs
        if x.steps and x.steps[0].edge not in between
    ]
    start, device = max(starts, default=(0.0, 0))
    if (share := (start - _first_start(trace)) / trace.seconds) >= _SERIOUS:
        text = f"{plan.place(device)} starts late, {share:.0%} of the step after the first device."
        yield Finding("warning", text, "timeline")


def _kernels(plan: Described, trace: Trace) -> Iterator[Finding]:
    costs: dict[tuple[str, int], float] = defaultdict(float)
    for program in plan.programs:
        spans, titles = trace.steps[program.device], plan.titles[program.device]
        for step, (start, end), title in zip(program.steps, spans, titles, strict=True):
            if title and not step.moves_data:
                costs[title, program.device] += end - start
    if costs:
        op, device = max(costs, key=costs.__getitem__)
        if (seconds := costs[op, device]) < _NOTABLE * trace.seconds:
            return
        text = (
            f"The costliest kernel computes {_in_words(plan, op)}: {duration(seconds)} "
            f"on {plan.place(device)}, {seconds / trace.seconds:.0%} of the step."
        )
        yield Finding("note", text, "timeline", op)


def _overheads(plan: Described, trace: Trace) -> Iterator[Finding]:
    spans = [span for each in trace.steps.values() for span in each]
    if not spans:
        return
    outside = 1 - (max(end for _, end in spans) - min(start for start, _ in spans)) / trace.seconds
    if outside >= 2 * _SERIOUS:
        text = (
            f"No device has work for {outside:.0%} of the step, while the run is fed, started "
            "and fetched. More work in each run would hide that."
        )
        yield Finding("warning", text, "timeline")
    device = max(range(len(trace.shares)), key=lambda index: trace.shares[index].transfer)
    mine = [
        (end - start, x)
        for x, (start, end) in zip(plan.transfers, trace.transfers, strict=True)
        if x.op and device in (x.source, x.destination)
    ]
    if mine and (share := trace.shares[device].transfer / trace.seconds) >= 2 * _NOTABLE:
        _, slowest = max(mine, key=lambda x: x[0])
        text = (
            f"{plan.place(device)} spends {share:.0%} of the step on transfers. The slowest is "
            f"{_in_words(plan, slowest.op or '')} ({size(slowest.bytes)})."
        )
        yield Finding(_level(share), text, "transfers", slowest.op)


def _unused(plan: Described) -> Iterator[Finding]:
    used = {program.device for program in plan.programs}
    # An asynchronous plan shows one worker's step, but each worker has rows.
    used |= {index for index, device in enumerate(plan.devices) if device.rows}
    if unused := [x.short_name for index, x in enumerate(plan.devices) if index not in used]:
        text = f"This plan has no work for {', '.join(unused)}."
        if any(op.reason.kind == "cost" for op in plan.ops):
            text += " Moving ops there is not predicted to repay the transfers."
        yield Finding("note", text, "ops")


def _prediction(plan: Described, seconds: float | None) -> Iterator[Finding]:
    if not seconds or not plan.predicted_seconds:
        return
    ratio = seconds / plan.predicted_seconds
    if ratio >= _MISPREDICTED:
        text = f"A step takes {ratio:.1f}× as long as predicted. "
        nominal = plan.costs == "nominal"
        text += (
            "The devices were not calibrated." if nominal else "Other programs may be competing."
        )
        yield Finding("warning", text, "timeline")
    elif ratio <= 1 / _MISPREDICTED:
        yield Finding("note", f"A step is {1 / ratio:.1f}× as fast as predicted.", "timeline")


def _in_words(plan: Described, name: str) -> str:
    op = plan.by_name.get(name)
    if op is None or op.forward is None:
        return name
    # An optimiser's update reads the gradient, beside its variable. Ops with no work may intervene.
    same = {name}
    for reader in plan.ops:
        if not same.isdisjoint(reader.inputs):
            if reader.forward is None and reader.colocated_with:
                return f"the gradient of {reader.colocated_with[0]}"
            if reader.reason.related in same:
                same.add(reader.name)
    return f"the gradient through {op.forward}"
