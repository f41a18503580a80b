"""The converters of the operators that neural networks are made of."""
