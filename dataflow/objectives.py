from dataflow.losses.objectives import *  # noqa: F403
