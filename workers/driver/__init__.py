"""The side of a run that is in the user's process. Start at `client`."""
