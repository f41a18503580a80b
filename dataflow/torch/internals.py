"""PyTorch's private names, in one place, so that a new version is checked in one place."""

import torch
from torch._decomp import decomposition_table as decomposition_table
from torch.utils._pytree import tree_leaves as tree_leaves


def symbolic_function(name: str) -> object:
    """The form of one of `math`'s functions that a trace of symbolic floats holds."""
    return getattr(torch, f"_sym_{name}")
