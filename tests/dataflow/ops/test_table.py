"""The op table on the NumPy evaluator: against each row's oracle, and with its batch split."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives import elementwise
from tests.dataflow.oracle import Oracle
from tests.dataflow.rows import AREAS, ROWS, batches
from tests.dataflow.rows.row import (
    ITSELF,
    TENSORFLOW,
    assert_same,
    blaming,
    listed,
    program,
    report,
    tensorflow,
)
from tests.placement.made_up import split_oracle

ROOT = Path(__file__).parents[3]
STEP = 1e-6


@pytest.mark.parametrize("rows", batches(32))
def test_rows(rows):
    failures, ours = [], {}
    for row in rows:
        with blaming(failures, row), df.Graph().as_default():
            made = program(row)
            ours[row] = values = Oracle().run(made.fetches, made.feeds)
            split = split_oracle([3, 0, 1, 2]).run(made.fetches, made.feeds)
            assert_same(split, values, row.tolerance)
            if callable(row.against):
                assert_same(values, [listed(row.against(*row.arrays()))], row.tolerance)
            if row.against != ITSELF:
                check_known_and_unknown_sizes(row, values[0])

    theirs = by_tensorflow({r: v for r, v in ours.items() if r.against == TENSORFLOW}, failures)
    for row, values in ours.items():
        with blaming(failures, row), df.Graph().as_default():
            assert_same(values, theirs.get(row, []), row.tolerance)
            if row.against != ITSELF and len(values) > (checked := len(theirs.get(row, [0]))):
                check_by_differences(row, [np.shape(value) for value in values[0]], checked)
    report(failures)


def check_known_and_unknown_sizes(row, values):
    results, feeds = row.built(shape_of=lambda shape: (None,) * len(shape))
    assert_same([Oracle().run(results, feeds)], [values], row.tolerance)
    results, feeds = row.built(shape_of=tuple)
    assert_same([Oracle().run(results, feeds)], [values], row.tolerance)
    if row.is_static:
        assert [result.shape for result in results] == [np.shape(value) for value in values]


def by_tensorflow(ours, failures):
    """Each row's values and as many orders of gradient as TensorFlow defines, from one run."""
    if not ours:
        return {}
    tf, made = tensorflow(), {}
    config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    with tf.Graph().as_default():
        for row, values in ours.items():
            with blaming(failures, row):
                made[row] = their_program(row, [np.shape(value) for value in values[0]])
        with tf.Session(config=config) as session:
            feeds = {x: value for each in made.values() for x, value in each.feeds.items()}
            try:
                found = session.run([each.fetches for each in made.values()], feeds)
                return dict(zip(made, found, strict=True))
            except tf.errors.OpError:
                found = {}
                for row, each in made.items():
                    with blaming(failures, row):
                        found[row] = session.run(each.fetches, each.feeds)
                return found


def their_program(row, shapes):
    for orders in range(row.their_orders, 0, -1):
        try:
            return program(row, shapes, module=tensorflow(), orders=orders)
        except LookupError:  # "No gradient defined"
            continue
    return program(row, shapes, module=tensorflow(), orders=0)


def check_by_differences(row, shapes, lowest):
    """Each order of gradient, from `lowest` up, predicts how the order before it changes."""
    made, rng = program(row, shapes, np.float64), np.random.default_rng(0)
    for order in range(lowest, len(made.fetches)):
        ys = [y for y in made.fetches[order - 1] if y.dtype.is_floating]
        xs, weights = made.sources[order - 1], made.weights[order - 1]
        steps = {x: rng.normal(size=made.feeds[x].shape) * STEP for x in xs}
        ahead, behind = (
            Oracle().run(ys, made.feeds | {x: made.feeds[x] + sign * steps[x] for x in xs})
            for sign in (1, -1)
        )
        changes = zip(weights, ahead, behind, strict=True)
        actual = sum(np.sum(made.feeds[w] * (a - b) / 2) for w, a, b in changes)
        grads = Oracle().run(made.fetches[order], made.feeds)
        predicted = sum(np.sum(grad * steps[x]) for grad, x in zip(grads, xs, strict=True))
        assert predicted == pytest.approx(actual, rel=1e-4, abs=1e-11), f"gradient {order}"


class Spy:
    """A module that notes which of its functions, and its namespaces', are taken."""

    def __init__(self, module, taken):
        self._module, self._taken = module, taken

    def __getattr__(self, name):
        found = getattr(self._module, name)
        if inspect.isfunction(found):
            self._taken.add(found)
        return Spy(found, self._taken) if inspect.ismodule(found) else found


def public_ops(module=df, prefix=""):
    """Each function that `composite` made, by every name that it has."""
    for name in module.__all__:
        found = getattr(module, name)
        if inspect.ismodule(found) and name != "compat" and hasattr(found, "__all__"):
            yield from public_ops(found, f"{prefix}{name}.")
        elif getattr(found, "_is_op", False):
            yield prefix + name, found


def test_every_public_op_has_a_row():
    ops, tested = dict(public_ops()), set()
    for row in ROWS:
        row.built(module=Spy(df, tested))
    for area in AREAS.values():
        for path, names in getattr(area, "ELSEWHERE", {}).items():
            text = (ROOT / path).read_text()
            assert [
                name for name in names if not re.search(rf"\b{name.split('.')[-1]}\b", text)
            ] == []
            tested |= {ops.get(name) for name in names}
    assert len(ops) > 100
    assert sorted(name for name, op in ops.items() if op not in tested) == []


def test_the_rows_reach_every_elementwise_function():
    reached = {elementwise.copy}
    for row in ROWS:
        with df.Graph().as_default() as graph:
            results, feeds = row.built()
            nodes = Oracle(graph).nodes(results, feeds)
            reached |= {n.primitive for n in nodes if isinstance(n.primitive, elementwise.Function)}
    assert set(elementwise.DECLARED.values()) - reached == set()
