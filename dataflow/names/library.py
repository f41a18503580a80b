"""Top-level names of `df`: library."""

__all__: list[str] = []
