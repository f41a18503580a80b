"""From a graph and a request to the IR: one Computation for each segment of the run."""
