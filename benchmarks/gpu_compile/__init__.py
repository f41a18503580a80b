"""Compiles kernels for GPUs that are not there, and judges the code. `make gpu-compile` runs it."""
