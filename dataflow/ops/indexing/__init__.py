"""Ops that read or write parts of a tensor by position."""
