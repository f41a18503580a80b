"""Steps with branches and loops, whose bodies are made of other steps."""

import dataflow as df
from tests.system.campaign import steps
from tests.system.campaign.draft import Value


def _body(g, x):
    """A tensor of the same shape, which waits for the assignments that were built on the way."""
    with g.inside() as updates:
        for _ in range(g.between(0, 2)):
            nested = (branch, loop) if g.depth == 1 else ()
            with g.somewhere():
                x = g.pick(*steps.KEEPING_SHAPE, recurrent, recurrent, *nested)(g, x) or x
            g.values.append(x)
        with df.control_dependencies(updates):
            return df.tanh(x.tensor)


def recurrent(g, x):
    if x.rank < 2 or not isinstance(width := x.dims[-1], int):
        return None
    return x.like(x.tensor @ g.variable(width, width, scale=width**-0.5))


def _predicate(g, x):
    return g.pick(
        lambda: g.fed((), df.bool, 2).tensor,
        lambda: g.mean(df.sin(x.tensor * 5)) > 0.0137,
        lambda: df.random_uniform([]) < 0.5,
        lambda: g.state() > 0.0137,
        lambda: df.size(x.tensor) % 2 > 0,
    )()


def branch(g, x):
    def taken():
        return _body(g, x)

    if g.chance(0.8):
        return x.like(df.cond(_predicate(g, x), taken, g.pick(taken, lambda: x.tensor)))
    return x.like(df.switch_case(g.fed((), df.int32, 4).tensor, [taken] * 3))


def loop(g, x):
    longest = 11 if g.depth == 0 else 3
    count = g.pick(lambda: g.pick(0, 1, 3), lambda: g.fed((), df.int32, longest).tensor)()
    ends_early = g.chance(0.3)

    def goes_on(i, y):
        return (i < count) & (g.mean(y) < 0.237) if ends_early else i < count

    def iteration(i, y):
        following = _body(g, x.like(y)) + df.cast(i, g.dtype) / 16
        return i + 1, df.reshape(following, df.shape(y))

    anything = [df.TensorShape([]), df.TensorShape([None] * x.rank)]

    def known(function):
        return lambda i, y: function(i, df.ensure_shape(y, x.tensor.shape))

    _, y = df.while_loop(known(goes_on), known(iteration), [0, x.tensor], anything)
    return x.like(df.ensure_shape(y, x.tensor.shape))


def over_rows(g, x):
    """Along the batch or along time."""
    axes = [a for a, size in enumerate(x.dims) if not isinstance(size, int) or size <= 12]
    if not axes:
        return None
    axis = g.pick(*axes)
    order = [axis, *(other for other in range(x.rank) if other != axis)]
    rows, dims = df.transpose(x.tensor, order), tuple(x.dims[other] for other in order)
    if g.chance(0.3):
        return Value(df.map_fn(lambda row: _body(g, Value(row, dims[1:])), rows), dims)

    def cell(state, row):
        return _body(g, Value(state / 2 + row, dims[1:]))

    first = df.zeros_like(df.reduce_sum(rows, 0))
    if g.chance(0.3):
        return Value(df.foldl(cell, rows, first), dims[1:])
    return Value(df.scan(cell, rows, first, reverse=g.chance()), dims)


FLOW = (branch, branch, loop, over_rows, steps.select_rows)
