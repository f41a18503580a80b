"""What users write. A step takes the draft and a value, and gives a value, or None if it cannot.

Values stay near 1 and away from the jumps of integer casts, so that rounding rarely matters.
"""

import math

import numpy as np

import dataflow as df
from tests.system.campaign.draft import BATCH, Value


def replaced(dims, axis, *sizes):
    return (*dims[:axis], *sizes, *dims[axis + 1 :])


def unary(g, x):
    function = g.pick(
        df.tanh, df.sin, df.cos, df.sigmoid, df.erf, df.atan, df.abs, df.negative, df.identity,
        df.nn.relu, df.nn.relu6, df.nn.gelu, df.nn.elu, df.nn.silu, df.nn.softplus,
        lambda t: df.exp(-df.square(t)), lambda t: df.log1p(t * t), lambda t: df.rsqrt(1 + t**2),
        lambda t: df.clip_by_value(t, -0.71, 0.43), lambda t: 1 * t, lambda t: t + t,
    )  # fmt: skip
    return x.like(function(x.tensor))


def binary(g, x):
    function = g.pick(
        df.add, df.subtract, df.maximum, df.minimum,
        lambda a, b: df.tanh(a) * b, lambda a, b: a / (1 + b * b),
        lambda a, b: df.where_v2(a > b + 0.137, a, b / 2), lambda a, b: df.add_n([a + b, b - a]),
    )  # fmt: skip
    pair = [x.tensor, g.partner(x)]
    return x.like(function(*(pair if g.chance() else pair[::-1])))


def stopped(g, x):
    g.is_smooth = False
    return x.like(df.stop_gradient(df.sin(x.tensor)) * x.tensor)


def through_integers(g, x):
    dtype = g.pick(df.int32, df.int32, df.int64, df.int8, df.uint8, df.int16, df.uint32)
    n = df.cast(df.tanh(x.tensor) * 9.3 + 10.47, dtype)
    axis = g.axis(x) if x.rank else None
    n = g.pick(
        lambda: (n - 10) // 3, lambda: (n - 10) % 4, lambda: n * n * n,
        lambda: df.bitwise.bitwise_xor(n, n + 5), lambda: df.maximum(n, 11),
        lambda: df.reduce_sum(n, axis, keepdims=True),
        lambda: df.reduce_max(n, axis, keepdims=True),
        lambda: df.cumsum(n, axis) if x.rank else n,
        lambda: df.cast(df.reduce_any(n > 14, axis, keepdims=True) ^ (n < 9), dtype),
    )()  # fmt: skip
    g.exact += [n, n > 3]
    return x.like(df.sin(df.cast(n % 7, g.dtype)) + x.tensor / 2)


def other_precision(g, x):
    g.is_smooth = False
    dtype = g.pick(df.float16, df.float32 if g.dtype is df.float64 else df.float64)
    y = df.cast(df.tanh(x.tensor), dtype)
    if x.rank and g.chance():
        y = df.nn.softmax(y, g.axis(x))
    return x.like(df.cast(y * y + y, g.dtype))


def dense(g, x):
    if not x.rank or not isinstance(inner := x.dims[-1], int):
        return None
    width, scale = g.width(), inner**-0.5
    if x.rank == 1 or g.chance(0.2):
        y = df.tensordot(x.tensor, g.variable(inner, width, scale=scale), 1)
    elif g.chance(0.25):
        y = df.matmul(x.tensor, g.variable(width, inner, scale=scale), transpose_b=True)
    else:
        y = x.tensor @ g.variable(inner, width, scale=scale)
    activation = g.pick(df.nn.relu, df.tanh, df.nn.leaky_relu, df.identity)
    return Value(activation(y + g.variable(width)), (*x.dims[:-1], width))


def gram(g, x):
    if x.rank < 2:
        return None
    a, b = df.tanh(x.tensor), df.cos(x.tensor + g.partner(x))
    *outer, rows, columns = x.dims
    if g.chance():
        return Value(df.matmul(a, b, transpose_a=True) / 8, (*outer, columns, columns))
    scores = df.matmul(a, b, transpose_b=True) / 8
    if g.chance() and g.has_room_for((*outer, rows, rows)):
        return x.like(df.nn.softmax(scores) @ x.tensor)
    return Value(scores, (*outer, rows, rows))


def reduce(g, x):
    axes = [axis for axis in range(x.rank) if g.chance(0.4)] or list(range(x.rank))[-1:]
    options = [g.mean, lambda t, *a, **k: df.reduce_sum(t, *a, **k) / 8]
    if all(isinstance(x.dims[axis], int) for axis in axes) or g.chance(0.3):
        options += [
            lambda t, *a, **k: df.tanh(df.reduce_max(t, *a, **k)),
            lambda t, *a, **k: df.tanh(df.reduce_min(t, *a, **k)),
            lambda t, *a, **k: df.tanh(df.reduce_logsumexp(t, *a, **k) / 4),
            lambda t, *a, **k: df.reduce_prod(1 + df.sin(t) / 64, *a, **k),
        ]
    how = g.pick("keep", "drop", "subtract", "subtract")
    y = g.pick(*options)(x.tensor, axes, keepdims=how != "drop")
    if how == "subtract":
        return x.like(x.tensor - y / 2)
    dims = [1 if axis in axes else size for axis, size in enumerate(x.dims)]
    return Value(y, tuple(n for axis, n in enumerate(dims) if how == "keep" or axis not in axes))


def softmax(g, x):
    if x.rank:
        return x.like(g.pick(df.nn.softmax, df.nn.log_softmax)(x.tensor, g.axis(x)))
    return None


def cross_entropy(g, x):
    if x.rank < 2 or not all(n == BATCH or isinstance(n, int) for n in x.dims):
        return None
    if x.dims[-1] == BATCH:
        return None
    labels = g.indices(x.dims[:-1], x.dims[-1])
    losses = df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=x.tensor)
    return x.like(x.tensor + df.tanh(losses)[..., None])


def normalise(g, x):
    if x.rank < 2 or not isinstance(width := x.dims[-1], int):
        return None
    by_batch = g.chance()
    axes = list(range(x.rank - 1)) if by_batch else [x.rank - 1]
    mean = g.mean(x.tensor, axes, keepdims=True)
    variance = g.mean(df.square(x.tensor - mean), axes, keepdims=True)
    if by_batch:
        running = g.state(width)
        g.updates.append(running.assign_sub((running - df.reshape(mean, [width])) / 4))
    offset, scale = g.variable(width), 1 + g.variable(width)
    return x.like(df.nn.batch_normalization(x.tensor, mean, variance, offset, scale, 0.1))


def winner(g, x):
    if (axis := g.fixed_axis(x)) is None:
        return None
    best = g.pick(df.argmax, df.argmin)(x.tensor, axis)
    g.exact.append(best)
    return x.like(x.tensor * (1 - df.one_hot(best, x.dims[axis], axis=axis, dtype=g.dtype) / 2))


def transpose(g, x):
    order = g.rng.permutation(x.rank).tolist()
    return Value(df.transpose(x.tensor, order), tuple(x.dims[axis] for axis in order))


def reshape(g, x):
    if x.rank < 2 or g.chance(0.2):
        axis = g.between(0, x.rank)
        return Value(df.expand_dims(x.tensor, axis), (*x.dims[:axis], 1, *x.dims[axis:]))
    sizes, axis = x.sizes(), g.between(0, x.rank - 2)
    if isinstance(size := x.dims[-1], int) and g.chance():
        part = g.pick(*(n for n in range(1, size + 1) if size % n == 0))
        split = part, size // part
        return Value(df.reshape(x.tensor, [*sizes[:-1], *split]), (*x.dims[:-1], *split))
    joined = sizes[axis] * sizes[axis + 1]
    y = df.reshape(x.tensor, [*sizes[:axis], joined, *sizes[axis + 2 :]])
    name = joined if isinstance(joined, int) else g.fresh_size()
    merged = Value(y, (*x.dims[:axis], name, *x.dims[axis + 2 :]))
    if g.chance() and (changed := dense(g, merged) if axis + 2 < x.rank else unary(g, merged)):
        rest = changed.dims[axis + 1 :]
        shape = [*sizes[: axis + 2], *changed.sizes()[axis + 1 :]]
        return Value(df.reshape(changed.tensor, shape), (*x.dims[: axis + 2], *rest))
    return merged


def cut(g, x):
    key, dims = [], []
    for size in x.dims:
        is_fixed = isinstance(size, int)
        if g.chance(0.3 if is_fixed else 0.7):
            key.append(g.pick(np.s_[:], np.s_[:], np.s_[::-1]))
            dims.append(size)
        elif is_fixed and g.chance(0.2):
            key.append(g.between(-size, size - 1))
        else:
            start = size // 2 if is_fixed else 1
            key.append(g.pick(np.s_[::2], np.s_[::-3], np.s_[start:], np.s_[: start + 1]))
            dims.append(len(range(size)[key[-1]]) if is_fixed else g.fresh_size())
    return Value(x.tensor[tuple(key)], tuple(dims))


def pad(g, x):
    if not x.rank:
        return None
    axis, mode, most = g.axis(x), "CONSTANT", 2
    if isinstance(size := x.dims[axis], int) and g.chance(0.4):
        mode, most = g.pick("REFLECT", "SYMMETRIC"), min(size - 1, 2)
    amounts = np.zeros((x.rank, 2), int)
    amounts[axis] = g.between(0, most), g.between(0, most)
    padded = size + int(amounts.sum()) if isinstance(size, int) else g.fresh_size()
    y = df.pad(x.tensor, amounts, mode, constant_values=g.pick(0, 0, 0.3))
    return Value(y, replaced(x.dims, axis, padded))


def join(g, x):
    parts = [g.pick(unary, binary, lambda g, x: x)(g, x).tensor for _ in range(g.pick(2, 2, 3, 6))]
    if not x.rank or g.chance(0.25):
        axis = g.between(0, x.rank)
        return Value(df.stack(parts, axis), (*x.dims[:axis], len(parts), *x.dims[axis:]))
    size = x.dims[axis := g.axis(x)]
    joined = size * len(parts) if isinstance(size, int) else g.fresh_size()
    repeats = replaced((1,) * x.rank, axis, len(parts))
    y = df.concat(parts, axis) if g.chance(0.75) else df.tile(x.tensor, repeats)
    return Value(y, replaced(x.dims, axis, joined))


def gate(g, x):
    if (axis := g.fixed_axis(x)) is None:
        return None
    count = next((n for n in (4, 3, 2) if x.dims[axis] % n == 0), 1)
    first, *others = df.split(x.tensor, count, axis)
    for other in others:
        first = first * df.sigmoid(other)
    return Value(first, replaced(x.dims, axis, x.dims[axis] // count))


def roll(g, x):
    return x.like(df.roll(x.tensor, g.between(-3, 3), g.axis(x))) if x.rank else None


def embed(g, x):
    """A table's gradient is sparse, unless the table is used in other ways too."""
    if not x.rank or not isinstance(width := x.dims[-1], int):
        return None
    rows = g.pick(3, 7, 2500 if g.is_large else 20)
    dims = [n if n == BATCH or isinstance(n, int) else 1 for n in x.dims[:-1]]
    table = g.variable(rows, width)
    looked_up = [df.nn.embedding_lookup(table, g.indices(dims, rows)) for _ in range(g.pick(1, 2))]
    return x.like(x.tensor + df.add_n(looked_up))


def gather(g, x):
    if (axis := g.fixed_axis(x)) is None:
        return None
    dims = g.pick((), (g.width(),), (2, 3), (BATCH,))
    indices = g.indices(dims, x.dims[axis])
    if axis == 0 and g.chance(0.3):
        return Value(df.gather_nd(x.tensor, indices[..., None]), replaced(x.dims, 0, *dims))
    return Value(df.gather(x.tensor, indices, axis=axis), replaced(x.dims, axis, *dims))


def scatter(g, x):
    if not x.rank or not (x.dims[0] == BATCH or isinstance(x.dims[0], int)):
        return None
    count = g.width()
    ids, dims = g.indices(x.dims[:1], count), (count, *x.dims[1:])
    if Value(None, dims).is_fixed and g.chance(0.4):
        y = df.tensor_scatter_nd_add(g.variable(*dims), ids[:, None], x.tensor / 4)
    else:
        how = g.pick(df.unsorted_segment_sum, df.unsorted_segment_mean, df.unsorted_segment_max)
        y = df.maximum(how(x.tensor / 4, ids, count), -2.3)
    return x.like(x.tensor + df.gather(y, ids)) if g.chance() else Value(y, dims)


def sort(g, x):
    if not x.rank:
        return None
    if isinstance(size := x.dims[-1], int) and g.chance(0.4):
        count = g.between(1, size)
        values, positions = df.nn.top_k(x.tensor, count)
        g.exact.append(positions)
        return Value(values, (*x.dims[:-1], count))
    return x.like(df.sort(x.tensor, g.axis(x), g.pick("ASCENDING", "DESCENDING")))


def running_total(g, x):
    if not x.rank:
        return None
    how = {"axis": g.axis(x), "exclusive": g.chance(), "reverse": g.chance()}
    if g.chance(0.7):
        return x.like(df.cumsum(x.tensor, **how) / 8)
    return x.like(df.cumprod(1 + df.sin(x.tensor) / 16, **how))


def noise(g, x):
    if g.chance():
        noise_shape = [g.pick(1, size) for size in x.sizes()] if x.rank and g.chance(0.3) else None
        return x.like(df.nn.dropout(x.tensor, rate=0.25, noise_shape=noise_shape))
    if x.rank and g.chance(0.2):
        return x.like(df.gather(x.tensor, df.random_shuffle(df.range(x.size(0)))))
    draw = g.pick(df.random_normal, df.random_uniform, df.truncated_normal)
    return x.like(x.tensor + draw(df.shape(x.tensor), dtype=g.dtype) / 4)


def select_rows(g, x):
    """How many there are depends on the data."""
    if not x.rank:
        return None
    keys = g.mean(df.sin(x.tensor * 3), list(range(1, x.rank))) if x.rank > 1 else x.tensor
    kept = Value(df.boolean_mask(x.tensor, keys > 0.0137), replaced(x.dims, 0, g.fresh_size()))
    return kept if g.chance(0.3) else x.like(x.tensor + g.mean(df.cos(kept.tensor), 0))


def _as_images(g, x):
    if x.rank == 4 and Value(None, x.dims[1:]).is_fixed:
        return x
    if x.rank < 2 or not Value(None, x.dims[1:]).is_fixed:
        return None
    most = 14 if g.is_large else 7
    dims = (x.dims[0], g.between(1, most), g.between(1, most), g.pick(1, 2, 3, g.width()))
    count, flat = math.prod(dims[1:]), df.reshape(x.tensor, [-1, math.prod(x.dims[1:])])
    pixels = df.tile(flat, [1, -(-count // math.prod(x.dims[1:]))])[:, :count]
    return Value(df.reshape(pixels, [-1, *dims[1:]]) + g.variable(*dims[1:]), dims)


def _pooled(g, images):
    window = [min(g.pick(2, 2, 3), size) for size in images.shape[1:3]]
    strides = window if g.chance(0.7) else [g.between(1, 3), g.between(1, 2)]
    pool = g.pick(df.nn.max_pool, df.nn.max_pool, df.nn.avg_pool)
    return pool(images, window, strides, g.pick("SAME", "VALID"))


def convolve(g, x):
    if not (x := _as_images(g, x)):
        return None
    (_, height, width, channels), padding = x.dims, g.pick("SAME", "SAME", "VALID")
    taps = [g.pick(1, 2, 3, 3, 3, 5)] * 2 if g.chance(0.7) else [g.between(1, 3), g.between(1, 4)]
    if padding == "VALID":
        taps = [min(taps[0], height), min(taps[1], width)]
    stride, out, scale = g.pick(1, 1, 2), g.width(), (math.prod(taps) * channels) ** -0.5
    kind = g.pick("plain", "plain", "plain", "depthwise", "transposed")
    if kind == "depthwise":
        filters = g.variable(*taps, channels, g.between(1, 2))
        y = df.nn.depthwise_conv2d(x.tensor, filters, [1, stride, stride, 1], padding)
    elif kind == "transposed":
        shape = [x.size(0), height * stride, width * stride, out]
        filters = g.variable(*taps, out, channels, scale=scale)
        y = df.nn.conv2d_transpose(x.tensor, filters, shape, stride, "SAME")
    else:
        dilations = g.pick(1, 1, 2) if stride == 1 and padding == "SAME" else 1
        filters = g.variable(*taps, channels, out, scale=scale)
        y = df.nn.conv2d(x.tensor, filters, stride, padding, dilations=dilations)
    if g.chance(0.7):
        y = df.nn.relu(df.nn.bias_add(y, g.variable(y.shape[3])))
    if g.chance(0.6):
        y = _pooled(g, y)
    return Value(y, (x.dims[0], *y.shape.as_list()[1:]))


def pool(g, x):
    if not (x := _as_images(g, x)):
        return None
    y = _pooled(g, x.tensor)
    return Value(y, (x.dims[0], *y.shape.as_list()[1:]))


def assign(g, x):
    """A write, and a read that comes after it, or is not ordered and so sees the old value."""
    shape = x.dims[-1:] if x.rank and isinstance(x.dims[-1], int) else ()
    state = g.state(*shape)
    summary = df.stop_gradient(df.tanh(g.mean(x.tensor, list(range(x.rank - len(shape))))))
    g.is_smooth = False
    write = g.pick(state.assign, state.assign_add, state.assign_sub)(summary - state / 2)
    if g.chance(0.3):
        g.updates.append(write)
        return x.like(x.tensor + state)
    with df.control_dependencies([write]):
        return x.like(x.tensor * df.cos(state))


def assign_rows(g, x):
    if x.rank != 2 or not isinstance(x.dims[1], int):
        return None
    if not (x.dims[0] == BATCH or isinstance(x.dims[0], int)):
        return None
    g.is_smooth = False
    state, rows = g.state(5, x.dims[1]), df.stop_gradient(df.tanh(x.tensor)) / 8
    how = g.pick(df.scatter_add, df.scatter_sub, df.scatter_max, df.scatter_update)
    g.updates.append(write := how(state, g.indices(x.dims[:1], 5), rows))
    return x.like(x.tensor + df.gather(g.pick(write, state), g.indices(x.dims[:1], 5)))


KEEPING_SHAPE = (
    unary, binary, binary, through_integers, softmax, normalise, winner, roll, embed, running_total,
    noise, assign, assign_rows, cross_entropy,
)  # fmt: skip
PLAIN = (
    *KEEPING_SHAPE, unary, binary, stopped, dense, dense, dense, gram, reduce, reduce, transpose,
    reshape, reshape, cut, pad, join, gate, gather, scatter, sort, convolve, convolve, pool,
)  # fmt: skip
