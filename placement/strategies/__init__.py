"""Ways to spread one run over several devices. Each is a rewrite into the same kind of plan."""
