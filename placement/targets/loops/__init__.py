"""Rewrites of the loops that run a known number of times, as those of recurrent layers do."""
