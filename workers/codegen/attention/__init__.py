"""The kernels of fused attention."""
