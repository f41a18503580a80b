"""Values to watch while training, for the dashboard and for TensorBoard."""

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish
from dataflow.summary.ops import audio, histogram, image, merge, merge_all, scalar, text

if TYPE_CHECKING:
    from placement.dashboard.file_writer import FileWriter

__all__ = ["FileWriter", "audio", "histogram", "image", "merge", "merge_all", "scalar", "text"]

publish(__name__, FileWriter="placement.dashboard.file_writer")
