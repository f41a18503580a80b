"""What the driver and the workers both need of their process: time, memory and signals."""
