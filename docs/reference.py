"""Writes reference.md: the page to look names up in, and the record of the public interface.

Run `python docs/reference.py` after adding to the interface, or changing a docstring's first
paragraph. It records a removal or a change only if CHANGELOG.md lists that name, with its upgrade
step, under the newest release's "Changed names".
"""

from __future__ import annotations

import argparse
import ast
import dataclasses
import functools
import inspect
import re
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import dataflow

PAGE = Path(__file__).with_suffix(".md")
CHANGELOG = PAGE.parents[1] / "CHANGELOG.md"
_OURS = ("dataflow", "placement", "workers")
_PREFACE = """# Reference

The whole public interface, which later versions keep. **What is not on this page is internal:** any
other module, and any other member of these classes. `help(name)` says more of each, and
[porting](porting.md) lists the differences from TensorFlow. An op takes tensors, or anything that
converts to one. `python docs/reference.py` writes this page."""

# Programs are given these and never make them, so their constructors are internal.
RETURNED = (
    "dataflow.data.dataset:ImageFolder",
    "dataflow.data.windows:Windows",
    "dataflow.nn.sampled:Candidates",
    "dataflow.ops.sorting:TopKV2",
    "dataflow.core.sparse:IndexedSlicesValue",
    "dataflow.summary.ops:Summary",
    "dataflow.train.inspection:CheckpointState",
    "placement.plan:Plan",
    "placement.plan:Transfer",
    "workers.devices.selection:DeviceInfo",
    "dataflow.models.function:Function",
)
NAMED_BUT_NOT_MADE = (
    *("DType", "Operation", "Tensor", "VariableScope", "data.Dataset", "data.Iterator"),
    *("distribute.Strategy", "onnx.Model", "saved_model.LoadedModel"),
)
# They lack an underscore only because much of the library reads them.
_INTERNAL_MEMBERS = {("DType", "dtype"), ("DType", "host_only")}
# The dashboard's other routes serve its own page, and change with that.
_ROUTES = ("/", "/api/runs")
_TEST_AIDS = ("DATAFLOW_SCHEDULE", "DATAFLOW_SIMULATED_GPUS")
_OPERATORS = re.compile(
    r"__(r?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor)"
    r"|neg|abs|invert|[lg][te]|call|getitem|iter|len|enter)__"
)


def namespaces(module: ModuleType = dataflow, path: str = "df") -> Iterator[tuple[str, ModuleType]]:
    yield path, module
    for name in dir(module):
        found = getattr(module, name)
        if isinstance(found, ModuleType) and found is not dataflow:
            yield from namespaces(found, f"{path}.{name}")


def offered(module: ModuleType) -> list[tuple[str, Any]]:
    """Its names and their values, but for the namespaces."""
    pairs = [(name, getattr(module, name)) for name in module.__all__]
    kept = [(name, x) for name, x in pairs if not isinstance(x, ModuleType) or x is dataflow]
    return sorted(kept, key=lambda pair: (pair[0].lower(), pair[0]))


def is_ours(value: Any) -> bool:
    is_code = inspect.isfunction(value) or inspect.isclass(value)
    return is_code and value.__module__.split(".")[0] in _OURS


@functools.cache
def homes() -> dict[Any, str]:
    """Where each function or class is described: under its own name, if it has that anywhere."""
    found: dict[Any, str] = {}
    for own_name_only in (True, False):
        for path, module in namespaces():
            for name, value in offered(module):
                if is_ours(value) and (value.__name__ == name or not own_name_only):
                    found.setdefault(value, f"{path}.{name}")
    return found


def is_made_by_users(cls: type) -> bool:
    return cls in homes() and homes()[cls].removeprefix("df.") not in NAMED_BUT_NOT_MADE


def lineage(cls: type) -> list[type]:
    """The class, and those of its bases that have no entry of their own."""
    described = {x for base in cls.__mro__[1:] if base in homes() for x in base.__mro__}
    return [base for base in cls.__mro__ if is_ours(base) and base not in described]


def parameters(value: Any) -> list[inspect.Parameter]:
    """Its public ones. A class's `**kwargs` also reach the keywords of its internal bases."""
    found = dict(inspect.signature(value).parameters)
    for base in lineage(value)[1:] if inspect.isclass(value) and "kwargs" in found else ():
        inherited = inspect.signature(base).parameters.values()
        found |= {p.name: p for p in inherited if p.kind is p.KEYWORD_ONLY and p.name not in found}
    kept = [p for p in found.values() if not p.name.startswith("_") and p.name != "self"]
    return sorted(kept, key=lambda p: p.kind)


def signature(value: Any) -> str:
    parts: list[str] = []
    for p in parameters(value):
        if p.kind is p.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        parts.append(stars + p.name + ("" if p.default is p.empty else f"={_literal(p.default)}"))
    return f"({', '.join(parts)})"


def _literal(value: Any) -> str:
    """The same text under any Python, in any process."""
    if isinstance(value, dataflow.DType):
        return value.name
    if value is None or type(value) in (bool, int, float, str, tuple):
        return repr(value)
    return value.__name__ if inspect.isfunction(value) else "..."


def summary(value: Any) -> str:
    """The first paragraph of its own docstring, on one line."""
    text = inspect.cleandoc(value.__doc__ or "")
    # A dataclass or a named tuple with no docstring is given its signature as one.
    is_generated = text.startswith(f"{getattr(value, '__name__', '')}(")
    return "" if is_generated else " ".join(text.split("\n\n")[0].split())


def members(cls: type) -> dict[str, Any]:
    """Its methods, properties and constants; and as None, what each instance is given."""
    found: dict[str, Any] = {}
    for base in reversed(lineage(cls)):
        fields = dict.fromkeys([*inspect.get_annotations(base), *_assigned(base)])
        is_record = dataclasses.is_dataclass(base) or issubclass(base, tuple)
        found |= vars(base) | fields if is_record else fields | vars(base)
    inherited = [members(base) for base in cls.__mro__[1:] if base in homes()]
    return {
        name: getattr(cls, name) if isinstance(value, classmethod | staticmethod) else value
        for name, value in sorted(found.items())
        if (not name.startswith("_") or _OPERATORS.fullmatch(name))
        and (cls.__name__, name) not in _INTERNAL_MEMBERS
        and (is_method_or_property(value) or not any(name in known for known in inherited))
    }


@functools.cache
def _classes(module: str) -> dict[str, ast.ClassDef]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


@functools.cache
def _assigned(cls: type) -> list[str]:
    nodes = ast.walk(_classes(cls.__module__)[cls.__name__])
    stores = [x for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)]
    return [x.attr for x in stores if isinstance(x.value, ast.Name) and x.value.id == "self"]


def is_method_or_property(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, property | functools.cached_property)


def _span(name: str, value: Any) -> str:
    if inspect.isfunction(value) and (name == "__call__" or not name.startswith("_")):
        return f"`{name}{signature(value)}`"
    return f"`{name} = {value!r}`" if type(value) in (int, str) else f"`{name}`"


def _listed(words: str, spans: list[str], indent: str = "") -> list[str]:
    return [f"{indent}- {words} {', '.join(spans)}"] if spans else []


def entry(name: str, value: Any) -> list[str]:
    if not inspect.isclass(value):
        spellings = getattr(value, "_spellings", {})
        others = ", ".join(f"`{old}`" for old in spellings)
        return [f"- {_span(name, value)}{others and f', or with {others}'}: {summary(value)}"]
    has_constructor = any(
        {"__init__", "__new__"} & vars(x).keys() for x in value.__mro__ if is_ours(x)
    )
    head = f"`{name}{signature(value) if has_constructor and is_made_by_users(value) else ''}`"
    bases = [base for base in value.__mro__[1:] if base in homes()]
    head += f", a `{homes()[bases[0]]}`" if bases else ""
    lines, plain = [f"- {head}: {summary(value)}"], []
    for key, member in members(value).items():
        if is_method_or_property(member) and summary(member):
            lines.append(f"  - {_span(key, member)}: {summary(member)}")
        elif key == "call" or not any(hasattr(base, key) for base in bases):
            plain.append(_span(key, member))
    return lines + _listed("Also" if len(lines) > 1 else "With", plain, "  ")


def _namespace(path: str, module: ModuleType) -> list[str]:
    lines, shared, renamed, values = [], [], [], []
    for name, value in offered(module):
        if not is_ours(value):
            values.append(_span(name, value))
        elif (home := homes()[value]) == f"{path}.{name}":
            lines += entry(name, value)
        elif home == f"df.{name}":
            shared.append(f"`{name}`")
        else:
            renamed.append(f"`{name} = {home}`")
    lines += _listed("As in `df`,", shared) + _listed("Other names,", renamed)
    return [f"## {path}", summary(module), "\n".join(lines + _listed("Also", values))]


def _commands() -> Iterator[str]:
    top = resolve_name("workers.cli:parser")()
    (commands,) = (x.choices for x in top._actions if isinstance(x, argparse._SubParsersAction))
    yield "- `--version`: The installed version."
    for name, command in sorted(commands.items()):
        arguments = [x for x in command._actions if x.dest != "help"]
        operands = "".join(f" {x.metavar or x.dest}" for x in arguments if not x.option_strings)
        yield f"- `{name}`{operands and f', with `{operands.strip()}`'}: {command.description}"
        flags = [
            f"`{flag} = {x.default}`" if x.default else f"`{flag}`"
            for x in arguments
            for flag in x.option_strings
        ]
        yield from _listed("Flags", flags, "  ")


def _routes() -> list[str]:
    from placement.dashboard import answers, reader, server

    with tempfile.TemporaryDirectory() as folder:
        logs = reader.Logs(Path(folder))
        routes = server.application(logs, None).routes
        answers.answer(logs, "runs")
    return [x for x in _ROUTES if any(route.path_regex.match(x) for route in routes)]


def _environment_variables() -> list[str]:
    files = (file for name in _OURS for file in (PAGE.parents[1] / name).rglob("*.py"))
    return sorted(
        {x for file in files for x in re.findall(r"DATAFLOW_\w+", file.read_text("utf-8"))}
    )


def page() -> str:
    spaces = list(namespaces())
    contents = ", ".join(f"[`{path}`](#{path.replace('.', '')})" for path, _ in spaces)
    blocks = [_PREFACE, textwrap.fill(contents, 100, break_on_hyphens=False)]
    for path, module in spaces:
        blocks += _namespace(path, module)
    returned = map(resolve_name, RETURNED)
    blocks += [
        "## Results",
        "What some calls give. These classes have no public name, but their members are public.",
        "\n".join(line for cls in returned for line in entry(cls.__name__, cls)),
        "## Commands",
        "Each follows `dataflow`, and explains itself with `--help`.",
        "\n".join(_commands()),
        "## Routes",
        "The [dashboard](dashboard.md) serves these.",
        *_listed("GET", [f"`{path}`" for path in _routes()]),
        "## Environment",
        "They are described under [devices](devices.md) and [switches](switches.md). The"
        " words in `DATAFLOW_DISABLE` and `DATAFLOW_DEBUG` name internals, and may change. So may"
        f" the aids to testing, {' and '.join(f'`{name}`' for name in _TEST_AIDS)}.",
        *_listed(
            "The variables",
            [f"`{name}`" for name in _environment_variables() if name not in _TEST_AIDS],
        ),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    import promises

    text = page()
    if lost := promises.broken(PAGE.read_text("utf-8"), text, CHANGELOG.read_text("utf-8")):
        sys.exit(
            "Users' programs rely on these. Restore them, or list each name in CHANGELOG.md under "
            "'Changed names':\n" + "\n".join(lost)
        )
    PAGE.write_text(text, "utf-8")
