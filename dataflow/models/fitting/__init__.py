"""What `Model.fit`, `evaluate` and `predict` are made of."""
