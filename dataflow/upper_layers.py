"""Loads the public names that live in `placement` and `workers`."""

import pkgutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parent.parent


def load(target: str) -> Any:
    """The object named "module" or "module:attribute"."""
    for package in ("placement", "workers"):
        spec = find_spec(package)
        if spec and spec.origin and Path(spec.origin).resolve().parent != _ROOT / package:
            raise ImportError(
                f"{spec.origin} hides the package '{package}', which is part of dataflow-cl. "
                "Give that file or folder another name."
            )
    return pkgutil.resolve_name(target)
