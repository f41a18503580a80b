"""Top-level names of `df`: inputs."""

from dataflow import data
from dataflow.specs import TensorSpec

__all__ = ["TensorSpec", "data"]
