"""Reads from the text of reference.md what it promises, as single facts.

An addition to the interface, such as a name or an optional last argument, only adds facts. So a
fact that one page has and a later one lacks is a program that stops working, unless it lists the
arguments that are needed, and the later page needs fewer.

What is promised is in backticks, in a list item, before any ": " and the description after it.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

_ITEM = re.compile(r"( *)- ((?:[^`:]|`[^`]*`)*)(?::.*)?")
_CALLABLE = re.compile(r"(\w+)(\(.*\))")


def broken(before: str, after: str, changelog: str = "") -> list[str]:
    """What the first page promises and the second does not, less what the changelog announces."""
    names = announced(changelog)
    kept = facts(after)
    needed = dict(filter(None, map(_needs, kept)))
    lost = facts(before) - kept
    lost -= {x for x in lost if (was := _needs(x)) and needed.get(was[0], was[1]) < was[1]}
    return sorted(fact for fact in lost if names.isdisjoint(_owners(fact)))


def _needs(fact: str) -> tuple[str, set[str]] | None:
    """The callable and the arguments that it needs, if the fact is about those."""
    name, found, arguments = fact.partition(" needs only ")
    return (name, set(re.findall(r"\w+", arguments))) if found else None


def announced(changelog: str) -> set[str]:
    """The names before the colon of each item under the newest release's "Changed names".

    An older release's entry, or a mention in passing, would excuse any later change to that name.
    """
    newest = "".join(re.split(r"(?m)^## ", changelog)[1:2])
    section = newest.partition("\n### Changed names\n")[2].partition("\n#")[0]
    items = filter(None, map(_ITEM.fullmatch, section.splitlines()))
    return {name for item in items for name in re.findall(r"`([^`(]*)[^`]*`", item[2])}


def _owners(fact: str) -> Iterator[str]:
    """The name that a fact is about, and each that it is a member of, as a user writes them."""
    section, *parts = fact.split()[0].split(".")
    first, separator = {"df": (["df"], "."), "Commands": (["dataflow"], " ")}.get(
        section, ([], ".")
    )
    return (separator.join(first + parts[:count]) for count in range(1, len(parts) + 1))


def facts(page: str) -> set[str]:
    # What follows each name, as in ".run takes `fetches`".
    about: dict[str, set[str]] = defaultdict(set)
    aliases: dict[str, str] = {}
    bases: dict[str, str] = {}
    section = entry = ""
    for line in page.splitlines():
        if line.startswith("## "):
            section = line.removeprefix("## ")
        if not (item := _ITEM.fullmatch(line)):
            continue
        indent, head = item.groups()
        spans = re.findall(r"`([^`]*)`", head)
        if indent:
            about[entry] |= {f".{name}{fact}" for x in spans for name, fact in _read(x)}
        elif head.startswith("As in"):
            aliases |= {f"{section}.{name}": f"{spans[0]}.{name}" for name in spans[1:]}
        elif head.startswith("Other names"):
            pairs = (span.split(" = ") for span in spans)
            aliases |= {f"{section}.{name}": target for name, target in pairs}
        elif head.startswith("`"):
            for name, fact in _read(spans[0]):
                about[entry := f"{section}.{name}"].add(fact)
            about[entry] |= {f" has `{span}`" for span in spans[1:]}
            bases |= {entry: spans[1]} if ", a `" in head else {}
        else:
            for name, fact in (pair for span in spans for pair in _read(span)):
                about[f"{section}.{name}"].add(fact)
    for name in bases:
        # A member may move up to a base, unseen by any program.
        for base in _ancestors(name, bases):
            own = {fact.split()[0] for fact in about[name]}
            about[name] |= {x for x in about[base] if x[0] == "." and x.split()[0] not in own}
    about |= {name: about[target] for name, target in aliases.items()}
    return {name + fact for name, known in about.items() for fact in known}


def _ancestors(name: str, bases: dict[str, str]) -> Iterator[str]:
    while name in bases:
        yield (name := bases[name])


def _read(span: str) -> Iterator[tuple[str, str]]:
    """The name that a span begins with, with each fact about it."""
    if not (found := _CALLABLE.fullmatch(span)):
        name, _, value = span.partition(" = ")
        yield name, " exists"
        yield from [(name, f" is {value}")] if value else []
        return
    yield found[1], " exists"
    yield from ((found[1], fact) for fact in _parameters(found[2]))


def _parameters(signature: str) -> Iterator[str]:
    given = ast.parse(f"lambda {signature[1:-1]}: 0", mode="eval").body.args
    positional = [*given.posonlyargs, *given.args]
    missing = [None] * (len(positional) - len(given.defaults))
    names = [each.arg for each in (*positional, *given.kwonlyargs)]
    defaults = dict(zip(names, [*missing, *given.defaults, *given.kw_defaults], strict=True))
    for number, each in enumerate(positional, 1):
        yield f" takes `{each.arg}` in place {number}"
    for name, default in defaults.items():
        yield f" takes `{name}`"
        yield from [f" has the default `{name}={ast.unparse(default)}`"] if default else []
    yield f" needs only ({', '.join(name for name in names if not defaults[name])})"
    yield from [" takes any number of arguments"] if given.vararg else []
    yield from [" takes further keywords"] if given.kwarg else []
