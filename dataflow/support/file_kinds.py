"""Says what a file is, once a reader has found that it is not what the reader wanted."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from dataflow.errors import DataLossError


@dataclass(frozen=True)
class Kind:
    """`start` is a pattern for the file's first bytes."""

    start: bytes
    name: str
    advice: str


_CONVERT = "Export its model to ONNX for df.onnx.load, or read its arrays with {} and set them."
_UNPACK = "Unpack it first."

SAFETENSORS = Kind(
    rb"....\0\0\0\0\{",
    "a safetensors file",
    "A checkpoint is for df.train.Saver, and a saved model for df.saved_model.load.",
)
ONNX = Kind(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x3a]", "an ONNX model", "Use df.onnx.load.")
# The first that matches counts.
_KINDS = (
    SAFETENSORS,
    ONNX,
    Kind(rb"\x89HDF\r\n", "an HDF5 file, such as Keras's .h5 weights", _CONVERT.format("Keras")),
    Kind(rb"PK\x03\x04.{26}metadata\.json", "a .keras file", _CONVERT.format("Keras")),
    Kind(rb"PK\x03\x04.{26}[^\0]*data\.pkl", "a PyTorch zip archive", _CONVERT.format("PyTorch")),
    Kind(rb"PK\x03\x04.{26}[^\0]*\.npy", "a NumPy .npz zip archive", "Read it with numpy.load."),
    Kind(rb"PK\x03\x04", "a zip archive", _UNPACK),
    Kind(rb"\x93NUMPY", "a NumPy .npy file", "Read it with numpy.load."),
    Kind(
        rb"\x80[\x02-\x05][^\0]",
        "a Python pickle, such as PyTorch's older files",
        _CONVERT.format("the program that wrote it"),
    ),
    Kind(rb"\x08\x01\x12", "a TensorFlow SavedModel", _CONVERT.format("TensorFlow")),
    Kind(rb"....TFL3", "a TensorFlow Lite model", "Convert it to ONNX for df.onnx.load."),
    Kind(rb"GGUF", "a GGUF model", "Export the model that it was made from to ONNX."),
    Kind(rb"\x1f\x8b\x08|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd", "a compressed file", _UNPACK),
    Kind(rb".{257}ustar", "a tar archive", _UNPACK),
    Kind(rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull`."),
    Kind(
        rb"(?i)\s*<(!doctype html|html[^>]*>\s*<)",
        "a web page",
        "Download the file that it links to.",
    ),
    Kind(rb"\s*\{\s*\"[\x20-\x7e]{6}", "JSON text", "Give the file that holds the weights."),
)
_HEAD_BYTES = 512


def refuse_other(path: Path, own: Kind, wanted: str) -> None:
    """Raise if the file is of a known kind that is not `own`. `wanted` is as "a checkpoint"."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    kind = next((x for x in _KINDS if re.match(x.start, head, re.DOTALL)), own)
    if kind is not own:
        raise DataLossError(f"{path} is {kind.name}, not {wanted}. {kind.advice}") from None
    refuse_tensorflow_checkpoint(path, wanted)


def refuse_tensorflow_checkpoint(path: Path, wanted: str) -> None:
    """Such a checkpoint is several files with no mark at their start, so their names tell."""
    stem = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    if Path(f"{stem}.index").is_file():
        advice = _CONVERT.format("tf.train.load_variable")
        raise DataLossError(f"{path} is a TensorFlow checkpoint, not {wanted}. {advice}") from None
