"""The kernel that takes some rows of a batch through every step of a recurrence."""
