"""Sizes that are known only in each run, so that one plan serves many. Start at `size.py`."""
