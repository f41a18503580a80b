"""Snapshots and a log of the runs since, from which a lost worker's variables are rebuilt."""
