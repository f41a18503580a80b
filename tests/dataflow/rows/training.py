"""Schedules are compared with TensorFlow step by step, so they have no rows."""

ROWS = []
ELSEWHERE = {
    "tests/dataflow/train/test_optimizers.py": [
        "train.cosine_decay",
        "train.cosine_decay_restarts",
        "train.exponential_decay",
        "train.inverse_time_decay",
        "train.linear_warmup",
        "train.natural_exp_decay",
        "train.piecewise_constant",
        "train.polynomial_decay",
    ]
}
