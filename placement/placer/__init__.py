"""Gives each node a device, within its constraints and the devices' memory. Start at `place`."""
