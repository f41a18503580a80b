"""The top-level names of `df`, by area."""
