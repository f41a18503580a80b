"""Top-level names of `df`: control."""

__all__: list[str] = []
