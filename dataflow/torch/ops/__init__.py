"""The converters of ATen operators."""
