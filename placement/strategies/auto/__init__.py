"""AutoStrategy: a search among the ways to spread a run.

    summary of the graph --> an estimate for every layout --> full plans for the best few --> one

An estimate takes microseconds and a plan up to seconds. Estimates only rank: what is chosen is
chosen by the simulator, and only real buffers say that a plan fits.
"""
