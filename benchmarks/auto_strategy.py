"""AutoStrategy's choice beside every fixed one. The target is within 5% of the best.

python -m benchmarks.auto_strategy
"""

import argparse
import json
import warnings
from contextlib import ExitStack
from functools import partial

import dataflow as df
from benchmarks.prediction import MODELS, measured, perceptron

UNLIKE = {
    "tiny": lambda: perceptron([16, 16, 10], 8),
    "heavy weights": lambda: perceptron([1024] * 5 + [10], 16),
    **{name: MODELS[name] for name in ("mlp", "cnn", "embedding", "recurrent")},
}
DEVICE = df.LogicalDevice("CPU", cores=1)
FIXED = {
    "one device": (1, None),
    "placement": (2, None),
    "mirrored": (2, df.distribute.MirroredStrategy()),
    "sharded state": (2, df.distribute.MirroredStrategy(shard_optimizer=True)),
    "sharded": (2, df.distribute.ShardedStrategy()),
    "split tensors": (2, df.distribute.ShardedStrategy(tensor_parallel=2)),
    "pipelined": (2, df.distribute.PipelineStrategy()),
}


def compare(name, rounds):
    """All the Sessions are open at once and take short turns, so that noise falls on all alike."""
    ways = FIXED | {"auto": (2, df.distribute.AutoStrategy())}
    with df.Graph().as_default(), ExitStack() as stack:
        step = UNLIKE[name]()
        sessions = [
            stack.enter_context(df.Session(devices=[DEVICE] * count, strategy=strategy))
            for count, strategy in ways.values()
        ]
        actions = [partial(session.run, *step) for session in sessions]
        for action in actions * 20:
            action()
        best = dict(zip(ways, measured(actions, rounds, seconds=0.06), strict=True))
        rivals = json.loads(sessions[-1].plan(*step).to_json())["rivals"]
        predicted = {
            x: y.plan(*step).predicted_seconds for x, y in zip(ways, sessions, strict=True)
        }
    auto = best.pop("auto")
    chosen = next(rival["name"] for rival in rivals if rival["chosen"])
    cells = "".join(f"{best[x] * 1e3:8.2f} ({predicted[x] * 1e3:5.2f})" for x in FIXED)
    print(f"{name:14}{cells}{auto * 1e3:8.2f}  {auto / min(best.values()):6.2f}  {chosen}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=UNLIKE, default=list(UNLIKE))
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*MirroredStrategy")
    print("Milliseconds for a step, with the prediction in brackets")
    print(f"{'':14}{''.join(f'{x:>16}' for x in FIXED)}{'auto':>8}  {'ratio':>6}  its choice")
    for name in arguments.models:
        compare(name, arguments.rounds)
