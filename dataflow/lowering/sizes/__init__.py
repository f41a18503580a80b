"""The symbolic sizes of a segment: which they are, their arithmetic, and the guards on them."""
