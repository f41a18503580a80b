"""What depends on the device that a node was placed on."""
