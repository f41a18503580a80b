"""Tensors whose values stay on the devices between calls, and are always current in Python."""
