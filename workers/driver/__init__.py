"""A Session's side of a run, in the user's process. Start at `dispatch`."""
