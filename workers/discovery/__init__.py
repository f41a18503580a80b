"""Which devices this host has. Nothing here loads OpenCL into the process that asks."""
