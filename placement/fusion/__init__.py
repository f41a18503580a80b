"""Joins each device's nodes into kernels. Start at `fuse`."""
