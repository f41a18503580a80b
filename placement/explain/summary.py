"""A whole plan in a screenful of text, for `Plan.explain()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from placement.explain.described import Described
from placement.explain.findings import findings
from placement.explain.profile import Profile
from placement.explain.reasons import duration
from placement.explain.trace import predicted
from placement.explain.words import counted, places, size

_BLOCKS = 16
_COSTLIEST = 5
# A device with less of a block's work only computes a shared constant there.
_LEAST_SHARE = 0.05


def summary(plan: Described) -> str:
    profile = Profile(plan, [predicted(plan)])
    under = f" under {plan.strategy}" if plan.strategy else ""
    sent = [x for x in plan.transfers if x.kind == "tensor"]
    opening = (
        f"{counted(len(plan.ops), 'op')} on {places(plan, (x.device for x in plan.programs))}"
        f"{under}. A step is predicted to take {duration(plan.predicted_seconds)}, "
        f"from {plan.costs} rates."
    )
    if sent:
        moved = size(sum(x.bytes for x in sent))
        opening += f" It sends {moved} between devices, in {counted(len(sent), 'transfer')}."
    costliest = [
        (op, plan.place(d), duration(x.median)) for op, d, x in profile.slowest(_COSTLIEST)
    ]
    parts = [
        opening,
        _table(
            ("Device", "Kernels", "Busy", "Transferring", "Waiting", "Memory"), _devices(profile)
        ),
        _table(("Block", "Runs on", "Time"), _blocks(profile)),
        _table(("Costliest ops", "Device", "Time"), costliest),
        "\n".join([*_tensors(plan), *(finding.text for finding in findings(profile))]),
    ]
    return "\n\n".join(filter(None, parts))


def _devices(profile: Profile) -> list[tuple[str, ...]]:
    plan = profile.plan
    return [
        (
            plan.place(x.device),
            f"{sum(step.kind == 'launch' for step in x.steps):,}",
            *(f"{share.median:.0%}" for share in profile.shares[x.device][:3]),
            "{} of {}".format(*map(size, (device.peak_bytes, device.memory_limit))),
        )
        for x in plan.programs
        for device in [plan.devices[x.device]]
    ]


def _blocks(profile: Profile) -> list[tuple[str, ...]]:
    """The longest, in the model's order."""
    times = {block: max(each.values()).median for block, each in profile.blocks.items()}
    kept = set(sorted(times, key=times.__getitem__)[-_BLOCKS:])
    rows: list[tuple[str, ...]] = []
    for block, each in profile.blocks.items():
        devices = [d for d, x in each.items() if x.median >= _LEAST_SHARE * times[block]]
        if block in kept:
            rows.append((block, places(profile.plan, devices), duration(times[block])))
    if rest := [seconds for block, seconds in times.items() if block not in kept]:
        rows.append((f"{len(rest)} more", "", duration(sum(rest))))
    return rows if len(rows) > 1 else []


def _tensors(plan: Described) -> Iterator[str]:
    if kinds := Counter(op.sharding.kind for op in plan.ops if op.sharding):
        listed = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
        yield f"Tensors that are in several places: {listed}."
    if types := Counter(op.precision for op in plan.ops if op.precision):
        listed = ", ".join(f"{count:,} in {dtype}" for dtype, count in types.most_common())
        yield f"Products: {listed}."


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows))
    return "\n".join(lines) if rows else ""
