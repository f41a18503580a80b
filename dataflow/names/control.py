"""Top-level names of `df`: control."""

from dataflow.graph import get_collection_ref, init_scope

__all__ = ["get_collection_ref", "init_scope"]
