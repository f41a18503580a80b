"""What slows a step or deserves a look, in plain words."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from placement.explain.described import Described, Op, Transfer
from placement.explain.profile import Profile, Spread, first_start
from placement.explain.reasons import duration
from placement.explain.trace import Trace
from placement.explain.words import cargo, collective_sentences, size

# Shares of a step. Below these, the noise of timing could be the whole story.
_NOTABLE = 0.05
SERIOUS = 0.15
_MISPREDICTED = 1.5
_NEARLY_FULL = 0.85
_LISTED = 3
# Below this, a message's latency costs more than its bytes.
_BULKY_BYTES = 100_000


@dataclass(frozen=True)
class Finding:
    level: str  # "warning" or "note"
    text: str
    view: str  # where to see more
    op: str | None = None
    share: float = 0.0  # of the step or the run, that it accounts for


def findings(profile: Profile, seconds: float | None = None) -> list[Finding]:
    """Mistakes first, then what takes time by its share, and then notes.

    `profile` is of measured steps if there are any, and `seconds` is a typical run.
    """
    plan, timed = profile.plan, []
    if profile.seconds.median > 0:
        slowest = _straggler(profile)
        timed = [
            *([] if slowest is None else [_pace(profile, slowest)]),
            *_waits(profile, slowest),
            *_late_start(profile),
            *_stalls(profile),
            *_kernels(profile),
            *_no_work(profile),
            *_transfers(profile),
        ]
    return [
        *_hints(plan),
        *_memory(plan),
        *sorted(timed, key=lambda finding: -finding.share),
        *_prediction(plan, seconds),
        *(Finding("note", text, "transfers") for text in collective_sentences(plan, _NOTABLE)),
        *(Finding("note", text, "ops") for text in plan.notes),
        *_unused(plan),
    ]


def _agreed(share: Spread, least: float) -> bool:
    """Whether three steps in four show that much, and at least half of the usual share."""
    return share.low >= max(least, share.median / 2)


def _level(share: float) -> str:
    return "warning" if share >= SERIOUS else "note"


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


def _replicas(profile: Profile) -> list[int]:
    """The devices that have rows of the batch, the least busy first."""
    working = [x.device for x in profile.plan.programs if profile.plan.devices[x.device].rows]
    return sorted(working, key=lambda index: profile.shares[index].compute.median)


def _straggler(profile: Profile) -> int | None:
    """The replica that computes for much longer than another, if there is one."""
    if not (replicas := _replicas(profile)):
        return None
    leads = [x.shares[replicas[-1]].compute - x.shares[replicas[0]].compute for x in profile.traces]
    return replicas[-1] if _agreed(profile.fraction(leads), SERIOUS) else None


def _pace(profile: Profile, slowest: int) -> Finding:
    plan, fastest = profile.plan, _replicas(profile)[0]
    slow, fast = plan.devices[slowest], plan.devices[fastest]
    most, least = (profile.shares[x].compute.median for x in (slowest, fastest))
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


def _waits(profile: Profile, straggler: int | None) -> Iterator[Finding]:
    """Waits for a straggler are left out: the tensor that comes first is not their cause."""
    plan, shares = profile.plan, [share.waiting for share in profile.shares]
    carried = {x.edge: x for x in plan.transfers}
    waiting = [device for device, share in enumerate(shares) if _agreed(share, _NOTABLE)]
    for device in sorted(waiting, key=lambda x: -shares[x].median)[:_LISTED]:
        # A tensor's micro-batches are one cause.
        causes: dict[tuple[str | None, int], list[int]] = defaultdict(list)
        for edge, source in profile.waits[0][device]:
            causes[carried[edge].op, source].append(edge)
        lengths = {
            cause: profile.fraction(
                [sum(x[device][edge, cause[1]] for edge in edges) for x in profile.waits]
            )
            for cause, edges in causes.items()
        }
        op, source = cause = max(lengths, key=lengths.__getitem__)
        if source == straggler:
            continue
        sender, share, transfer = (
            plan.place(source),
            shares[device].median,
            carried[causes[cause][0]],
        )
        what = f"{cargo(plan, transfer)} from {sender}" if op else f"{sender} to finish"
        text = f"{plan.place(device)} waits {share:.0%} of the step"
        if lengths[cause].median > 0.8 * share:
            text += f" for {what}."
        elif _agreed(lengths[cause], _NOTABLE / 2):
            text += f". Its longest wait is for {what}."
        else:
            text, op = f"{text} for other devices, with no one tensor to blame.", None
        yield Finding(_level(share), text, "timeline", None if plan.bucket(transfer) else op, share)


def _late_start(profile: Profile) -> Iterator[Finding]:
    """A device that begins by awaiting another is among the waits instead."""
    plan = profile.plan
    between = {x.edge for x in plan.transfers if x.source is not None}
    delays = [
        (profile.fraction([x.steps[d][0][0] - first_start(x) for x in profile.traces]), d)
        for d in (x.device for x in plan.programs if x.steps and x.steps[0].edge not in between)
    ]
    delay, device = max(delays, default=(Spread(), 0))
    if _agreed(delay, SERIOUS):
        text = f"{plan.place(device)} starts late, {delay.median:.0%} of the step"
        yield Finding("warning", f"{text} after the first device.", "timeline", share=delay.median)


def _stalls(profile: Profile) -> Iterator[Finding]:
    share, device = max((x.stalled, device) for device, x in enumerate(profile.shares))
    if _agreed(share, SERIOUS):
        text = (
            f"{profile.plan.place(device)} loses {share.median:.0%} of the step to stalls, which "
            "strike other kernels each time. Another program may be using it."
        )
        yield Finding("warning", text, "timeline", share=share.median)


def _kernels(profile: Profile) -> Iterator[Finding]:
    for op, device, seconds in profile.slowest(1):
        share = Spread(*(x / profile.seconds.median for x in seconds))
        if _agreed(share, _NOTABLE):
            text = (
                f"The costliest op is {op}: {duration(seconds.median)} "
                f"on {profile.plan.place(device)}, {share.median:.0%} of the step."
            )
            yield Finding("note", text, "timeline", op, share.median)


def _no_work(profile: Profile) -> Iterator[Finding]:
    def outside(trace: Trace) -> float:
        last = max((spans[-1][1] for spans in trace.steps.values() if spans), default=trace.seconds)
        return trace.seconds - last + first_start(trace)

    if _agreed(share := profile.fraction(list(map(outside, profile.traces))), 2 * SERIOUS):
        text = (
            f"No device has work for {share.median:.0%} of the step, while the run is fed, started "
            "and fetched. More work in each run would hide that."
        )
        yield Finding("warning", text, "timeline", share=share.median)


def _transfers(profile: Profile) -> Iterator[Finding]:
    plan = profile.plan
    share, device = max((x.transfer, device) for device, x in enumerate(profile.shares))
    mine = [
        (seconds.median, x)
        for x, seconds in zip(plan.transfers, profile.transfers, strict=True)
        if x.op and device in (x.source, x.destination)
    ]
    if not mine or not _agreed(share, 2 * _NOTABLE):
        return
    (program,) = (x for x in plan.programs if x.device == device)
    steps = zip(program.steps, profile.steps[device], strict=True)
    # A stall that strikes a receive is no fault of the tensor's.
    if sum(x.median for step, x in steps if step.moves_data) < _NOTABLE * profile.seconds.median:
        return
    _, slowest = max(mine, key=lambda x: x[0])
    text = f"{plan.place(device)} spends {share.median:.0%} of the step on transfers. "
    text += _heaviest_variable(plan, [x for _, x in mine]) or (
        f"The slowest is {cargo(plan, slowest)} ({size(slowest.bytes)})."
    )
    op = None if plan.bucket(slowest) else slowest.op
    yield Finding(_level(share.median), text, "transfers", op, share.median)


def _heaviest_variable(plan: Described, transfers: Sequence[Transfer]) -> str | None:
    """Says so if one variable takes most of the bytes, and they are enough to matter."""
    sent: Counter[str] = Counter()
    for transfer in transfers:
        sent["" if plan.bucket(transfer) else transfer.op or ""] += transfer.bytes
    by_variable: dict[str | None, list[str]] = {}
    for name in sent:
        if op := plan.by_name.get(name):
            by_variable.setdefault(op.weight, []).append(name)
    for variable, names in by_variable.items():
        moved = sum(sent[name] for name in names)
        if variable and moved >= max(sent.total() / 2, _BULKY_BYTES):
            updates = sum(not plan.by_name[name].is_gradient for name in names)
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
