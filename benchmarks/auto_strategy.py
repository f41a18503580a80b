"""AutoStrategy's choice beside every fixed one. The target is within 10% of the best.

python -m benchmarks.auto_strategy
"""

import argparse
import json
import warnings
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
    "sharded": (2, df.distribute.MirroredStrategy(shard_optimizer=True)),
    "pipelined": (2, df.distribute.PipelineStrategy()),
}


def timed(step, devices, strategy):
    """Sessions take turns, since each one's workers may spin for a moment after a step."""
    with df.Session(devices=[DEVICE] * devices, strategy=strategy) as session:
        for _ in range(20):
            session.run(*step)
        (seconds,) = measured([partial(session.run, *step)], rounds=2, seconds=0.15)
        return seconds, json.loads(session.plan(*step).to_json())["rivals"]


def compare(name, rounds):
    with df.Graph().as_default():
        step, best = UNLIKE[name](), {}
        for _ in range(rounds):
            for label, how in (FIXED | {"auto": (2, df.distribute.AutoStrategy())}).items():
                seconds, rivals = timed(step, *how)
                best[label] = min(best.get(label, seconds), seconds)
    auto, predicted = best.pop("auto"), {x["name"]: x["seconds"] for x in rivals}
    chosen = next(rival["name"] for rival in rivals if rival["chosen"])
    cells = "".join(f"{best[x] * 1e3:8.2f} ({predicted[x] * 1e3:5.2f})" for x in FIXED)
    print(f"{name:14}{cells}{auto * 1e3:8.2f}  {chosen:11}{auto / min(best.values()):6.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=UNLIKE, default=list(UNLIKE))
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*MirroredStrategy")
    print("Milliseconds for a step, with the prediction in brackets")
    print(f"{'':14}{''.join(f'{x:>16}' for x in FIXED)}{'auto':>8}  {'its choice':11}{'ratio':>6}")
    for name in arguments.models:
        compare(name, arguments.rounds)
