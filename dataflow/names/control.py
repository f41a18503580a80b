"""Top-level names of `df`: control."""

from dataflow.graph import add_to_collections, get_collection_ref, init_scope

__all__ = ["add_to_collections", "get_collection_ref", "init_scope"]
