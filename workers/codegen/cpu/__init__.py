"""Products and convolutions for CPUs."""
