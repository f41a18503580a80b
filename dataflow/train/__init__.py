"""Optimisers and checkpoints."""

from dataflow.train.checkpoints import latest_checkpoint
from dataflow.train.optimizer import Optimizer
from dataflow.train.optimizers import AdamOptimizer, GradientDescentOptimizer, MomentumOptimizer
from dataflow.train.saver import Saver
from dataflow.train.steps import get_or_create_global_step

__all__ = [
    "AdamOptimizer",
    "GradientDescentOptimizer",
    "MomentumOptimizer",
    "Optimizer",
    "Saver",
    "get_or_create_global_step",
    "latest_checkpoint",
]
