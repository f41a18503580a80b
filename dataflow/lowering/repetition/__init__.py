"""Finds equal layers among a run's ops, and lowers the run with only two of them."""
