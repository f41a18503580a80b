"""Divides a model into the scopes that its author would name: each layer, the head, and so on."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from placement.explain.described import Described, Op

NO_SCOPE = "(no scope)"
# A scope with more of the ops is divided, unless it is one of a numbered series.
_LARGEST = 0.25
# Nor is one whose members are this small on average: they are ops, and not layers.
_OPS_A_MEMBER = 10
_NUMBER = re.compile(r"_?\d+$")

_Scope = tuple[str, ...]


def blocks(plan: Described) -> dict[str, str]:
    """Each op's block. A gradient is in that of its forward op, and an update in its variable's."""
    paths = {op.name: tuple(_subject(plan, op).split("/")) for op in plan.ops}
    sizes = Counter(path[:end] for path in paths.values() for end in range(1, len(path)))
    named = {path[:end] for path in paths.values() for end in range(1, len(path) + 1)}
    members = Counter(name[:-1] for name in named)
    series: dict[tuple[_Scope, str], list[_Scope]] = defaultdict(list)
    for scope in sizes:
        series[scope[:-1], _NUMBER.sub("", scope[-1])].append(scope)

    def block(path: _Scope) -> str:
        scope: _Scope = ()
        while len(scope) < len(path) and path[: len(scope) + 1] in sizes:
            scope = path[: len(scope) + 1]
            is_numbered = len(series[scope[:-1], _NUMBER.sub("", scope[-1])]) > 1
            is_flat = sizes[scope] < _OPS_A_MEMBER * members[scope]
            if is_numbered or is_flat or sizes[scope] <= _LARGEST * len(paths):
                break
        return "/".join(scope) or NO_SCOPE

    return {name: block(path) for name, path in paths.items()}


def _subject(plan: Described, op: Op) -> str:
    name = op.forward or op.weight or op.name
    beside = plan.by_name.get(name, op).colocated_with
    return beside[0] if beside else name
