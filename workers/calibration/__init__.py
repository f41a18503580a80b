"""Measures devices and links, by timing small computations on them."""
