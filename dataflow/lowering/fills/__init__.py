"""Initial values as functions of position, which a device computes in its own memory."""
