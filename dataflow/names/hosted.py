"""Top-level names of `df`: hosted."""

__all__: list[str] = []
