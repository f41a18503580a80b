"""An output layer and its loss, a block of rows at a time."""
