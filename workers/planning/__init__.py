"""Makes and caches the plans for a set of devices. Nothing here calls a worker."""
