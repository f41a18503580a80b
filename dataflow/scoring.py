from dataflow.losses.scoring import *  # noqa: F403
