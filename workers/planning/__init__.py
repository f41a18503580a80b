"""A Session's plans: making and caching them, and measuring the devices that they are for."""
