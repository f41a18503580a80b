"""What slows a step or deserves a look, in plain words."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from placement.explain.described import Described, Op, Transfer
from placement.explain.reasons import duration
from placement.explain.trace import Trace

# Shares of a step. Below these, the noise of one timed step could be the whole story.
_NOTABLE = 0.05
_SERIOUS = 0.15
_MISPREDICTED = 1.5
_NEARLY_FULL = 0.85
_LISTED = 3
# Following a tensor to its variable is a pass over the ops, so only the largest are followed.
_TRACED = 16
# Below this, a message's latency costs more than its bytes.
_BULKY_BYTES = 100_000


@dataclass(frozen=True)
class Finding:
    level: str  # "warning" or "note"
    text: str
    view: str  # where to see more
    op: str | None = None
    share: float = 0.0  # of the step, that it accounts for


def findings(
    plan: Described, trace: Trace, seconds: float | None, diverged: Sequence[tuple[int, str]] = ()
) -> list[Finding]:
    """Warnings first. `trace` is a measured step if there is one, and `seconds` a typical run.

    `diverged` gives the step at which a curve stopped being finite, and its tag.
    """
    found = [
        Finding("warning", f"{tag} was NaN or infinite by step {step:,}.", "curves")
        for step, tag in diverged[:_LISTED]
    ]
    found += [*_hints(plan), *_memory(plan)]
    found += [Finding("note", text, "ops") for text in plan.notes]
    if trace.seconds > 0:
        slowest = _straggler(plan, trace)
        timed = [
            *([] if slowest is None else [_pace(plan, trace, slowest)]),
            *_waits(plan, trace, slowest),
            *_late_start(plan, trace),
            *_kernels(plan, trace),
            *_no_work(trace),
            *_transfers(plan, trace),
        ]
        found += sorted(timed, key=lambda finding: -finding.share)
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


def _replicas(plan: Described, trace: Trace) -> list[int]:
    """The devices that have rows of the batch, the least busy first."""
    working = [index for index, device in enumerate(plan.devices) if device.rows]
    return sorted(working, key=lambda index: trace.shares[index].compute)


def _straggler(plan: Described, trace: Trace) -> int | None:
    """The replica that computes for much longer than another, if there is one."""
    replicas = [x for x in _replicas(plan, trace) if x in trace.steps]
    if not replicas:
        return None
    lead = trace.shares[replicas[-1]].compute - trace.shares[replicas[0]].compute
    return replicas[-1] if lead >= _SERIOUS * trace.seconds else None


def _pace(plan: Described, trace: Trace, slowest: int) -> Finding:
    fastest = next(x for x in _replicas(plan, trace) if x in trace.steps)
    slow, fast = plan.devices[slowest], plan.devices[fastest]
    most, least = (trace.shares[x].compute / trace.seconds for x in (slowest, fastest))
    text = (
        f"{slow.short_name} sets the pace: it computes for {most:.0%} of the step on {slow.rows} "
        f"rows, and {fast.short_name} for {least:.0%} on {fast.rows}."
    )
    if slow.model == "NumPy" != fast.model:
        text += " It uses NumPy, where an OpenCL driver would be faster."
    if _is_mirrored(plan) and abs((slow.rows or 0) - (fast.rows or 0)) <= 1:
        text += ' With shares="auto" it would get fewer rows.'
    return Finding("warning", text, "timeline", share=most - least)


def _is_mirrored(plan: Described) -> bool:
    return (plan.strategy or "").startswith("Mirrored")


def _waits(plan: Described, trace: Trace, straggler: int | None) -> Iterator[Finding]:
    """Waits for a straggler are left out: the tensor that comes first is not their cause."""
    sources = {x.edge: x.source for x in plan.transfers}
    worst = []
    for program in plan.programs:
        waits: dict[tuple[str | None, int | None], float] = defaultdict(float)
        spans = trace.steps[program.device]
        free = _first_start(trace)
        for step, (start, end) in zip(program.steps, spans, strict=True):
            source = None if step.edge is None else sources.get(step.edge)
            if step.kind == "receive" and source not in (None, straggler):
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
        yield Finding(_level(share), text, "timeline", op, share)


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
        yield Finding("warning", text, "timeline", share=share)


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
        yield Finding("note", text, "timeline", op, seconds / trace.seconds)


def _no_work(trace: Trace) -> Iterator[Finding]:
    spans = [span for each in trace.steps.values() for span in each]
    if not spans:
        return
    outside = 1 - (max(end for _, end in spans) - min(start for start, _ in spans)) / trace.seconds
    if outside >= 2 * _SERIOUS:
        text = (
            f"No device has work for {outside:.0%} of the step, while the run is fed, started "
            "and fetched. More work in each run would hide that."
        )
        yield Finding("warning", text, "timeline", share=outside)


def _transfers(plan: Described, trace: Trace) -> Iterator[Finding]:
    device = max(range(len(trace.shares)), key=lambda index: trace.shares[index].transfer)
    mine = [
        (end - start, x)
        for x, (start, end) in zip(plan.transfers, trace.transfers, strict=True)
        if x.op and device in (x.source, x.destination)
    ]
    if not mine or (share := trace.shares[device].transfer / trace.seconds) < 2 * _NOTABLE:
        return
    _, slowest = max(mine, key=lambda x: x[0])
    text = f"{plan.place(device)} spends {share:.0%} of the step on transfers. "
    text += _heaviest_variable(plan, [x for _, x in mine]) or (
        f"The slowest is {_in_words(plan, slowest.op or '')} ({size(slowest.bytes)})."
    )
    yield Finding(_level(share), text, "transfers", slowest.op, share)


def _heaviest_variable(plan: Described, transfers: Sequence[Transfer]) -> str | None:
    """Says so if one variable takes most of the bytes, and they are enough to matter."""
    sent: Counter[str] = Counter()
    for transfer in transfers:
        sent[transfer.op or ""] += transfer.bytes
    by_variable: dict[str | None, list[str]] = {}
    for name, _ in sent.most_common(_TRACED):
        if op := plan.by_name.get(name):
            by_variable.setdefault(_variable_of(plan, op), []).append(name)
    for variable, names in by_variable.items():
        moved = sum(sent[name] for name in names)
        if variable and moved >= max(sent.total() / 2, _BULKY_BYTES):
            updates = sum(plan.by_name[name].forward is None for name in names)
            what = "to update" if updates else "the gradient of"
            text = (
                f"Of the {size(sent.total())} that it moves, {size(moved)} are {what} {variable}."
            )
            if _is_mirrored(plan) and updates > 1:
                text += " With shard_optimizer=True the optimiser's state would not travel."
            return text
    return None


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
    variable = _variable_of(plan, op)
    return f"the gradient of {variable}" if variable else f"the gradient through {op.forward}"


def _variable_of(plan: Described, op: Op) -> str | None:
    """The variable that this op updates, or of whose gradient it is a part."""
    if op.forward is None:
        return op.colocated_with[0] if op.colocated_with else None
    # An optimiser's update reads the gradient, beside its variable. Ops with no work may intervene,
    # and so may the sum over a tied variable's uses.
    same = {op.name}
    for reader in plan.ops:
        if not same.isdisjoint(reader.inputs):
            if reader.forward is None and reader.colocated_with:
                return reader.colocated_with[0]
            if reader.reason.related in same or (reader.kind, reader.type) == ("add", op.type):
                same.add(reader.name)
    return None
