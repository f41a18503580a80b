"""The graph that users build: tensors, shapes and variables."""
