"""ONNX models as ordinary graphs, and graphs as ONNX models. It needs the `onnx` extra."""

import pkgutil
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from dataflow.api import missing

if TYPE_CHECKING:
    from dataflow.onnx.cache import Cache
    from dataflow.onnx.exporting.model import export
    from dataflow.onnx.loading import Model, load

__all__ = ["Cache", "Model", "export", "load"]

_MODULES = {"Cache": "cache", "Model": "loading", "export": "exporting.model", "load": "loading"}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Each loads on first use, so that `from dataflow import *` works without the extra."""
    if name not in _MODULES:
        missing.refuse(__name__, name)
    if find_spec("onnx") is None:
        raise ModuleNotFoundError("df.onnx needs the onnx package: pip install onnx", name="onnx")
    return pkgutil.resolve_name(f"{__name__}.{_MODULES[name]}:{name}")
