"""What `benchmarks/first_step.py` runs, each time in a new process."""
