"""Optimisers, learning-rate schedules, moving averages and checkpoints."""

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish

if TYPE_CHECKING:
    from dataflow.train.averages import ExponentialMovingAverage
    from dataflow.train.checkpoints import latest_checkpoint
    from dataflow.train.inspection import get_checkpoint_state, list_variables, load_variable
    from dataflow.train.optimizer import Optimizer
    from dataflow.train.optimizers import (
        AdadeltaOptimizer,
        AdagradOptimizer,
        AdamOptimizer,
        AdamWOptimizer,
        GradientDescentOptimizer,
        MomentumOptimizer,
        RMSPropOptimizer,
    )
    from dataflow.train.saver import Saver
    from dataflow.train.schedules import (
        cosine_decay,
        cosine_decay_restarts,
        exponential_decay,
        inverse_time_decay,
        linear_warmup,
        natural_exp_decay,
        piecewise_constant,
        polynomial_decay,
    )
    from dataflow.train.schedules import piecewise_constant as piecewise_constant_decay
    from dataflow.train.steps import (
        create_global_step,
        get_global_step,
        get_or_create_global_step,
        global_step,
    )

__all__ = [
    "AdadeltaOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "AdamWOptimizer",
    "ExponentialMovingAverage",
    "GradientDescentOptimizer",
    "MomentumOptimizer",
    "Optimizer",
    "RMSPropOptimizer",
    "Saver",
    "cosine_decay",
    "cosine_decay_restarts",
    "create_global_step",
    "exponential_decay",
    "get_checkpoint_state",
    "get_global_step",
    "get_or_create_global_step",
    "global_step",
    "inverse_time_decay",
    "latest_checkpoint",
    "linear_warmup",
    "list_variables",
    "load_variable",
    "natural_exp_decay",
    "piecewise_constant",
    "piecewise_constant_decay",
    "polynomial_decay",
]

publish(__name__)
