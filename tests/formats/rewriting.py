"""Changes what a checkpoint holds and keeps its checksums right, as another writer might."""

import json
import zlib

from safetensors import safe_open
from safetensors.numpy import load_file, save


def opened(file):
    """Its tensors, and its manifest with the metadata parsed."""
    with safe_open(file, "numpy") as stored:
        manifest = json.loads(stored.metadata()["dataflow"])
    return load_file(file), manifest | {"metadata": json.loads(manifest["metadata"])}


def checksums(tensors):
    return {k: zlib.crc32(f"{x.dtype}{x.shape}".encode() + x.tobytes()) for k, x in tensors.items()}


def sealed(tensors, manifest):
    """A file's bytes. The manifest is its text, or what `opened` gave."""
    if not isinstance(manifest, str):
        manifest = json.dumps(manifest | {"metadata": json.dumps(manifest["metadata"])})
    return save(
        tensors, {"dataflow": manifest, "dataflow.crc32": str(zlib.crc32(manifest.encode()))}
    )
