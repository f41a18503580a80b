"""ONNX models as ordinary graphs. It needs the `onnx` extra."""

from dataflow.onnx.load import load

__all__ = ["load"]
