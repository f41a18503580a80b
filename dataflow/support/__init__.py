"""Plumbing that knows nothing of tensors: switches, limits, files and the operating system."""
