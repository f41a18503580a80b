"""One program for each device, with its buffers and edges. Start at `partition`."""
