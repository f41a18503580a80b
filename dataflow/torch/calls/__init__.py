"""Runs a function's traces: picks one for a call, ties its state to Variables, and feeds it."""
