"""The demo's network, unchanged, trained asynchronously on its digits."""

import importlib
from pathlib import Path

import dataflow as df


def test_it_reaches_the_demos_accuracy(local_session, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[4] / "examples")
    demo = importlib.import_module("mnist_cnn")
    training, held_out = demo.load(None)
    # Whole batches only, so that one step is compiled.
    steps = [x for x in demo.batches(len(training.labels), 6) if len(x) == demo.BATCH]
    network = demo.Network(28, 28, 10, len(steps))
    strategy = df.distribute.ParameterServerStrategy(synchronous=False)
    session = local_session(devices=[df.LogicalDevice("CPU", cores=1)] * 3, strategy=strategy)
    overlapped = 0
    for rows in steps:
        session.run(network.step, network.feeds(training, rows))
        overlapped += session._runner.has_steps_in_progress
    assert overlapped > len(steps) / 10
    assert session.run(network.steps_done) == len(steps)
    guesses = session.run(network.predictions, {network.images: held_out.images})
    assert (guesses == held_out.labels).mean() >= 0.96
