"""What depends on the kind of device that runs a node. Start at `specialise`."""
