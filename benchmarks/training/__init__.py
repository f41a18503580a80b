"""One Adam step on two cores, beside PyTorch, TensorFlow and JAX. `make bench` runs it."""
