"""Values to watch while training, for the dashboard and for TensorBoard."""

from typing import TYPE_CHECKING, Any

from dataflow.summary.ops import audio, histogram, image, merge, merge_all, scalar, text
from dataflow.upper_layers import load as _load

if TYPE_CHECKING:
    from placement.dashboard.file_writer import FileWriter

__all__ = ["FileWriter", "audio", "histogram", "image", "merge", "merge_all", "scalar", "text"]


def __getattr__(name: str) -> Any:
    if name != "FileWriter":
        raise AttributeError(f"module 'dataflow.summary' has no attribute {name!r}")
    return _load("placement.dashboard.file_writer:FileWriter")


def __dir__() -> list[str]:
    return __all__
