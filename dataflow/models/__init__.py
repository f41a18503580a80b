"""`Model`, `fit` and `function`, which run their graphs in a Session that they are given."""
