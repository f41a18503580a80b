"""Ray: joining it, starting workers as its actors, and reserving their devices. See `cluster`."""
