"""A device's side of a run, in its worker. It knows a backend and a transport, and not Ray."""
