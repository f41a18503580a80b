from collections import Counter

import numpy as np

import dataflow as df
from tests.dataflow.oracle import Oracle
from workers.driver.runner import Runner
from workers.planning.planner import Planner


def devices(count, driver="numpy", **options):
    return [df.LogicalDevice("CPU", driver=driver, **options)] * count


def counting(monkeypatch, *methods):
    """Counts, by name, the calls of `Planner.plan` and of these (class, name) pairs."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments, **named):
            counts[name] += 1
            return original(*arguments, **named)

        monkeypatch.setattr(owner, name, counted)

    for pair in ((Planner, "plan"), *methods):
        count(*pair)
    return counts


def outcome(runner, fetches, feeds):
    try:
        return runner.run(fetches, feeds)
    except df.errors.DataflowError as error:
        return error


def assert_same_outcome(actual, expected, tolerance=2e-4):
    if isinstance(expected, Exception):
        assert (type(actual), str(actual)) == (type(expected), str(expected))
        return
    if isinstance(actual, Exception):
        raise actual
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs is not None and np.asarray(theirs).dtype.kind == "f":
            scale = np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max(initial=1)
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_agrees_at(model, session, all_feeds):
    """With the evaluator, which lowers each size for itself. Errors must agree too."""
    oracle = Oracle()
    for feeds in all_feeds:
        expected, actual = (outcome(x, model.fetches, feeds) for x in (oracle, session))
        try:
            assert_same_outcome(actual, expected)
            assert_same_outcome(session.run(model.variables), oracle.run(model.variables))
        except Exception as error:
            error.add_note(f"{model} at {[np.shape(x) or x for x in feeds.values()]}")
            raise


def shared_runs(monkeypatch):
    """Lists the sizes of each run of a plan that has symbolic ones."""
    listed, run = [], Runner.run

    def listing(runner, schedule, feeds, sizes=(), **options):
        listed.extend([sizes] * bool(sizes))
        return run(runner, schedule, feeds, sizes, **options)

    monkeypatch.setattr(Runner, "run", listing)
    return listed
