"""Rewrites from one Computation to the next that hold on any device. Start at `simplify`."""
