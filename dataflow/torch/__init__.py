"""PyTorch steps and models, run on any devices."""
