from .aliases import piecewise_constant_decay as piecewise_constant_decay
from .averages import ExponentialMovingAverage as ExponentialMovingAverage
from .checkpoints import latest_checkpoint as latest_checkpoint
from .inspection import (
    get_checkpoint_state as get_checkpoint_state,
    list_variables as list_variables,
    load_variable as load_variable,
)
from .optimizer import Optimizer as Optimizer
from .optimizers import (
    AdadeltaOptimizer as AdadeltaOptimizer,
    AdagradOptimizer as AdagradOptimizer,
    AdamOptimizer as AdamOptimizer,
    AdamWOptimizer as AdamWOptimizer,
    GradientDescentOptimizer as GradientDescentOptimizer,
    MomentumOptimizer as MomentumOptimizer,
    RMSPropOptimizer as RMSPropOptimizer,
)
from .saver import Saver as Saver
from .schedules import (
    cosine_decay as cosine_decay,
    cosine_decay_restarts as cosine_decay_restarts,
    exponential_decay as exponential_decay,
    inverse_time_decay as inverse_time_decay,
    linear_warmup as linear_warmup,
    natural_exp_decay as natural_exp_decay,
    piecewise_constant as piecewise_constant,
    polynomial_decay as polynomial_decay,
)
from .steps import (
    create_global_step as create_global_step,
    get_global_step as get_global_step,
    get_or_create_global_step as get_or_create_global_step,
    global_step as global_step,
)
