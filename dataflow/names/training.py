"""Top-level names of `df`: training."""

__all__: list[str] = []
