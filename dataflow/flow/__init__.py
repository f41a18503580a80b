"""Control flow, and ops that call back into Python."""
