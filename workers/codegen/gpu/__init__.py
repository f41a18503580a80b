"""Products and convolutions for GPUs."""
