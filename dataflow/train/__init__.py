"""Optimisers."""

from dataflow.train.optimizer import Optimizer
from dataflow.train.optimizers import AdamOptimizer, GradientDescentOptimizer, MomentumOptimizer
from dataflow.train.steps import get_or_create_global_step

__all__ = [
    "AdamOptimizer",
    "GradientDescentOptimizer",
    "MomentumOptimizer",
    "Optimizer",
    "get_or_create_global_step",
]
