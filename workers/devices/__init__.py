"""Which devices a host has, and which a Session gets. OpenCL loads only in child processes."""
