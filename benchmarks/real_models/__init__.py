"""Real PyTorch models, through `df.torch.function` and in PyTorch itself."""
