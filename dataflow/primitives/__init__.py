"""The few operations that everything else is composed from, each with its rules side by side."""
