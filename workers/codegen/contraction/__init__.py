"""What the kernels of products and convolutions share: their geometry, and their writer."""
