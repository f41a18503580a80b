"""One command that checks, tunes and times a GPU, beside PyTorch. docs/gpus.md has the method."""
