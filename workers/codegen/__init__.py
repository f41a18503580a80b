"""Generates OpenCL C for kernels. Nothing here touches a driver."""
