"""How the public names load, and what is said of one that does not exist."""
