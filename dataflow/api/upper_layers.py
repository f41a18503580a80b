"""Loads the public names that live in `placement` and `workers`.

Users have files of those names too. One that only lies on the path does no harm, since ours are
loaded from where they are. But a process cannot import both.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

PACKAGES = ("placement", "workers")
_ROOT = Path(__file__).resolve().parents[2]


def load(target: str) -> Any:
    """The object named "module" or "module:attribute"."""
    claim_names()
    name, _, attribute = target.partition(":")
    module = import_module(name)
    return getattr(module, attribute) if attribute else module


def claim_names() -> None:
    """From now on, importing either package gives ours."""
    for package in PACKAGES:
        found = find_spec(package)
        if found and found.origin and Path(found.origin).resolve().parent == _ROOT / package:
            continue
        place = (found and found.origin) or "A module of yours"
        clash = (
            f"{place} has the name of the package '{package}', which is part of "
            "dataflow-cl, and a program cannot import both. Give yours another name."
        )
        if package in sys.modules:
            raise ImportError(clash)
        _load_in_place(package, clash)


def _load_in_place(package: str, clash: str) -> None:
    def explain(name: str) -> Any:
        raise AttributeError(f"'{package}' has no attribute {name!r}. {clash}")

    spec = spec_from_file_location(package, _ROOT / package / "__init__.py")
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["__getattr__"] = explain
    sys.modules.setdefault(package, module)
