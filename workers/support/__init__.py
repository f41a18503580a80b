"""What every layer needs of the system: processes, threads, memory, signals and a disk cache."""
