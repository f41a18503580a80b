"""Why each op went where it did, and a plan as plain data."""
