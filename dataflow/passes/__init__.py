"""From the graph that a user built to a Computation, and from one Computation to the next."""
