"""How long a kernel, a transfer or a whole step takes, predicted and then corrected."""
