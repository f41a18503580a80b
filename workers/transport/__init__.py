"""How the driver and the workers of one Session reach each other."""
