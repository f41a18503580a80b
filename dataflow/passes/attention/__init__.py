"""Recognises attention and its gradient, however they were written. Start at `rewrite.py`."""
