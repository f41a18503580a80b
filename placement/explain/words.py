"""A plan's tensors and collectives, as a person would name them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from placement.explain.described import Collective, Described, Transfer

_COLLECTIVES = {
    "all_reduce": ("summed", "all-reduce"),
    "reduce_scatter": ("summed", "reduce-scatter"),
    "reduce": ("summed", "reduction"),
    "all_gather": ("gathered", "all-gather"),
}
_DEVICES_NAMED = 4


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def places(plan: Described, devices: Iterable[int]) -> str:
    *others, last = [plan.place(device) for device in sorted(devices)] or ["no device"]
    if len(others) >= _DEVICES_NAMED:
        return f"{len(others) + 1} devices"
    return f"{', '.join(others)} and {last}" if others else last


def cargo(plan: Described, transfer: Transfer) -> str:
    if bucket := plan.bucket(transfer):
        return f"a bucket of {_tensors(plan, [bucket])}"
    return in_words(plan, transfer.op or "")


def in_words(plan: Described, name: str) -> str:
    op = plan.by_name.get(name)
    if op and op.is_gradient and op.weight:
        return f"the gradient of {op.weight}"
    return f"the gradient through {op.forward}" if op and op.forward else name


def collective_sentences(plan: Described, least: float = 0.0) -> Iterator[str]:
    """For each kind that sends over that share of the bytes: what is combined, how, and where."""
    total = sum(x.bytes for x in plan.transfers if x.kind == "tensor")
    for kind, (verb, noun) in _COLLECTIVES.items():
        numbers = {n for n, x in enumerate(plan.collectives) if x.kind == kind}
        alike = [plan.collectives[n] for n in sorted(numbers)]
        sent = [x for x in plan.transfers if x.collective in numbers]
        if sum(x.bytes for x in sent) <= least * total:
            continue
        among = {end for x in sent for end in (x.source, x.destination) if end is not None}
        are = "are" if sum(len(x.members) for x in alike) > 1 else "is"
        text = (
            f"{_tensors(plan, alike)} ({size(sum(x.bytes for x in alike))}) {are} {verb} across "
            f"{places(plan, among)} by {noun}, which sends {size(sum(x.bytes for x in sent))} in "
            f"{counted(len(sent), 'message')}."
        )
        if text.startswith("the gradient "):
            text = f"T{text[1:]}"
        if buckets := [x for x in alike if len(x.members) > 1]:
            count, alone = sum(len(x.members) for x in buckets), len(alike) - len(buckets)
            text += f" {count} small ones travel together, in {counted(len(buckets), 'bucket')}"
            text += f", and {alone} alone." if alone else "."
        if adders := {device for x in alike for device in x.summed_on}:
            each = all(set(x.summed_on) == adders for x in alike) and len(adders) > 1
            text += f" The adding is done on {'each of ' * each}{places(plan, adders)}."
        yield text


def _tensors(plan: Described, collectives: Sequence[Collective]) -> str:
    ops = [plan.by_name.get(member.op) for x in collectives for member in x.members]
    if len(ops) == 1:
        return in_words(plan, collectives[0].members[0].op)
    gradients = sum(bool(op and op.is_gradient) for op in ops)
    if gradients in (0, len(ops)):
        return counted(len(ops), "gradient" if gradients else "tensor")
    return f"{counted(gradients, 'gradient')} and {counted(len(ops) - gradients, 'other tensor')}"
