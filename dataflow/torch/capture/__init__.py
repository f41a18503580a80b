"""Traces a PyTorch function to a functional graph of ATen operators."""
