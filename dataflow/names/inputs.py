"""Top-level names of `df`: inputs."""

__all__: list[str] = []
