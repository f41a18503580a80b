"""Reverse-mode automatic differentiation of a graph."""
