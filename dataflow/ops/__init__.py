"""The ops that users call, composed from primitives."""
