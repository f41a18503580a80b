"""Top-level names of `df`: indexing."""

__all__: list[str] = []
