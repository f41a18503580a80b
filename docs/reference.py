"""Writes reference.md from the signatures and docstrings of every public name.

Run `python docs/reference.py` after changing any; a test fails while the page is out of date.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import dataflow

PAGE = Path(__file__).with_suffix(".md")
_OURS = ("dataflow", "placement", "workers")
_PREFACE = """# Reference

Every public name, as `docs/reference.py` finds it. An op takes tensors, or anything that converts
to one. [Porting](porting.md) lists the differences from TensorFlow.
"""


def namespaces(module: ModuleType, path: str) -> Iterator[tuple[str, ModuleType]]:
    yield path, module
    for name in sorted(module.__all__):
        found = getattr(module, name)
        if isinstance(found, ModuleType) and found is not dataflow and hasattr(found, "__all__"):
            yield from namespaces(found, f"{path}.{name}")


def members(module: ModuleType) -> list[tuple[str, Any]]:
    pairs = [(name, getattr(module, name)) for name in set(module.__all__)]
    kept = [pair for pair in pairs if not isinstance(pair[1], ModuleType)]
    return sorted(kept, key=lambda pair: (pair[0].lower(), pair[0]))


def is_ours(value: Any) -> bool:
    is_code = inspect.isfunction(value) or inspect.isclass(value)
    return is_code and value.__module__.split(".")[0] in _OURS


def signature(value: Any, *, is_method: bool = False) -> str:
    """The parameters and their defaults, without annotations or anything private."""
    try:
        parameters = list(inspect.signature(value).parameters.values())
    except ValueError:
        return ""
    parts = []
    for parameter in parameters[is_method:]:
        if parameter.name.startswith("_"):
            continue
        is_starred = any(part.startswith("*") for part in parts)
        if parameter.kind is parameter.KEYWORD_ONLY and not is_starred:
            parts.append("*")
        text = str(parameter.replace(annotation=parameter.empty))
        parts.append(f"{parameter.name}=..." if "<" in text else text)
    return f"({', '.join(parts)})"


def description(value: Any) -> str:
    text = inspect.cleandoc(value.__doc__ or "")
    # A dataclass or a named tuple with no docstring is given its signature as one.
    if text.startswith(f"{getattr(value, '__name__', '')}("):
        return ""
    spellings = getattr(value, "_spellings", {})
    if renamed := [f"`{old}` for `{new}`" for old, new in spellings.items() if new]:
        text += f"\nIt accepts {', '.join(renamed)}."
    if ignored := [f"`{old}`" for old, new in spellings.items() if not new]:
        text += f"\nIt ignores {', '.join(ignored)}."
    return text


def item(heading: str, text: str) -> str:
    return f"- `{heading}`" + (f"\n{textwrap.indent(text, '  ')}" if text else "")


def attributes(cls: type, public: set[Any]) -> Iterator[str]:
    """Its methods and properties, with those of the bases that have no entry of their own."""
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        if not is_ours(base) or (base is not cls and base in public):
            break
        found = vars(base) | found
    for name, value in sorted(found.items()):
        if name.startswith("_"):
            continue
        if isinstance(value, property):
            yield item(name, description(value))
        elif inspect.isfunction(value):
            yield item(name + signature(value, is_method=True), description(value))
        elif isinstance(value, classmethod | staticmethod):
            yield item(name + signature(getattr(cls, name)), description(value))
        elif name.isupper():
            yield item(name, "")


def page() -> str:
    spaces = list(namespaces(dataflow, "df"))
    # Each function or class is described once, under its own name where it has that.
    homes: dict[Any, str] = {}
    for own_name_only in (True, False):
        for path, module in spaces:
            for name, value in members(module):
                if is_ours(value) and (value.__name__ == name or not own_name_only):
                    homes.setdefault(value, f"{path}.{name}")

    contents = ", ".join(f"[`{path}`](#{path.replace('.', '')})" for path, _ in spaces)
    blocks = [_PREFACE.strip(), filled(contents)]
    for path, module in spaces:
        entries, aliases, values = [], [], []
        for name, value in members(module):
            if not is_ours(value):
                values.append(f"`{name}`")
            elif (home := homes[value]) != f"{path}.{name}":
                aliases.append(f"`{name}`" + ("" if home == f"df.{name}" else f" (`{home}`)"))
            else:
                inner = attributes(value, set(homes)) if inspect.isclass(value) else []
                text = "\n".join(filter(None, [description(value), *inner]))
                entries.append(item(name + signature(value), text))
        blocks += [f"## {path}", description(module), "\n".join(entries)]
        if aliases:
            blocks.append(filled(f"Described under `df`, or as shown: {', '.join(aliases)}."))
        if values:
            blocks.append(filled(f"Also: {', '.join(values)}."))
    return "\n\n".join(filter(None, blocks)) + "\n"


def filled(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(page())
