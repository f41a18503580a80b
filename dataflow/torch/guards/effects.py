"""What a step changed in old objects, undone after the trace and done again after each run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

from dataflow.torch.guards.kinds import members, native_base, same
from dataflow.torch.guards.ledger import Ledger, Tracked
from dataflow.torch.guards.places import MISSING, ArrayContents, Contents, Place, evaluate
from dataflow.torch.guards.symbols import Symbols
from dataflow.torch.guards.templates import Templates


@dataclass(frozen=True, slots=True)
class Effect:
    """`function(*arguments)`, where a place or a term stands for its value before the call."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    line: tuple[str, int]


class Effects:
    def __init__(
        self, ledger: Ledger, symbols: Symbols, deferred: Sequence[Effect], line: tuple[str, int]
    ) -> None:
        # The traced values that the effects need.
        self.outputs: list[Any] = []
        self._templates = Templates()
        make = self._templates.maker(ledger, symbols, self.outputs)
        self._effects = [
            (effect.function, [make(value, effect.line) for value in effect.arguments])
            for effect in (*_changes(ledger, line), *deferred)
        ]

    def __len__(self) -> int:
        return len(self._effects)

    def replay(self, outputs: Sequence[Any]) -> None:
        fill = self._templates.filler(outputs)
        calls = [
            (function, [evaluate(fill(template)) for template in templates])
            for function, templates in self._effects
        ]
        for function, arguments in calls:
            function(*arguments)


def undo(ledger: Ledger) -> None:
    for place, before in reversed(ledger.journal):
        if isinstance(place, Contents):
            if _differ(place.holder, before):
                place.set(before)
        elif place.get() is not before and not _same_array(place, before):
            place.set(before)


def _changes(ledger: Ledger, line: tuple[str, int]) -> Iterator[Effect]:
    for tracked in ledger.tracked.values():
        yield from _container_changes(ledger, tracked, line)
    for place, before in ledger.journal:
        if isinstance(place, ArrayContents) and not _same_array(place, before):
            yield Effect(place.set, [place.get()], line)
    for identity, write in ledger.writes.items():
        place, after = write.place, write.place.get()
        # Storing the value that was there still matters, unless each call will find it there.
        assured = identity in ledger.reads or identity in ledger.supplied
        if write.term is not None:
            yield Effect(place.set, [write.term], write.line)
        elif not (assured and same(after, write.before)):
            yield Effect(place.set, [after], write.line)


def _container_changes(ledger: Ledger, tracked: Tracked, line: tuple[str, int]) -> Iterator[Effect]:
    container, through = tracked.place.holder, ledger.appended_through.get(id(tracked.place.holder))
    if not tracked.read and not tracked.cleared:
        yield Effect(_add, [through or container, tracked.added], line)
        return
    if through:
        ledger.rely_on_places(through)
    if not tracked.cleared and not _differ(container, tracked.before):
        return
    after = members(container)
    if tracked.cleared or not isinstance(container, dict) or _reordered(tracked.before, after):
        yield Effect(tracked.place.set, [after], line)
        return
    before = dict(tracked.before)
    for key, value in (dict.fromkeys(before, MISSING) | dict(after)).items():
        place = ledger.item(container, key)
        known = place.identity in ledger.writes or place.identity in ledger.supplied
        if value is not before.get(key, MISSING) and not known:
            yield Effect(place.set, [value], line)


def _add(container: Any, items: list[Any]) -> None:
    base = native_base(type(container))
    (base.update if issubclass(base, set) else base.extend)(container, items)


def _differ(container: Any, before: list[Any]) -> bool:
    after = members(container)
    if len(after) != len(before):
        return True
    if isinstance(container, dict):
        return any(a is not c or b is not d for (a, b), (c, d) in zip(before, after, strict=True))
    return not all(map(is_, before, after))


def _reordered(before: list[Any], after: list[Any]) -> bool:
    """Whether a dict's keys are in another order than stores and deletions would leave."""
    remaining = {id(key) for key, _ in after}
    kept = [key for key, _ in before if id(key) in remaining]
    return not all(map(is_, kept, (key for key, _ in after)))


def _same_array(place: Place, before: Any) -> bool:
    return isinstance(place, ArrayContents) and same(place.get(), before)
