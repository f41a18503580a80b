"""The graph that users build: tensors, shapes, variables and their gradients."""
