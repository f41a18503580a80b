"""Lowers a segment once for many sizes. Start at `sharing.py`."""
