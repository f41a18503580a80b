"""Ops whose course, or whose shape, depends on data."""
