"""Ray: joining it (`connection`), starting workers as its actors, and reserving their devices."""
