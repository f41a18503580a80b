"""PyTorch steps and models, run on any devices. It needs the `torch` extra."""

import pkgutil
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from dataflow.api import missing
from dataflow.support.gc_pause import collector_paused

if TYPE_CHECKING:
    from dataflow.torch.functions import function

__all__ = ["function"]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """It loads on first use, so that `help(df)` works without the extra."""
    if name not in __all__:
        missing.refuse(__name__, name)
    for package in ("torch", "xxhash"):
        if find_spec(package) is None:
            advice = 'pip install "dataflow-cl[torch]"'
            raise ModuleNotFoundError(f"df.torch needs {package}: {advice}", name=package)
    with collector_paused():
        return pkgutil.resolve_name(f"{__name__}.functions:{name}")
