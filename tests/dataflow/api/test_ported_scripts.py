"""Whole scripts in TensorFlow 1's idioms give its numbers, alone and under strategies.

Each takes the module and a function that opens an initialised Session.
"""

import functools

import numpy as np
import pytest

import dataflow as df
from dataflow.support import nest
from tests.dataflow.rows.row import tensorflow
from tests.placement.strategies.models import numpy_devices

ROWS = np.random.default_rng(0).normal(size=(7, 6)).astype(np.float32)
WORDS = np.random.default_rng(1).integers(6, size=(7, 4))


def weights(tf, name, *shape):
    start = np.random.default_rng(list(name.encode())).normal(size=shape) / 2
    return tf.get_variable(name, shape, initializer=tf.constant_initializer(start))


def accumulation(tf, open_session):
    x, w = tf.placeholder(tf.float32, [None, 6]), weights(tf, "w", 6, 2)
    step, total = tf.train.get_or_create_global_step(), tf.Variable(tf.zeros([6, 2]), False)
    optimizer = tf.train.AdamOptimizer(tf.train.exponential_decay(0.1, step, 2, 0.5, True))
    ((grad, _),) = optimizer.compute_gradients(tf.reduce_mean((x @ w) ** 2))
    zero, add = total.assign(tf.zeros_like(total)), total.assign_add(tf.clip_by_norm(grad, 1.0))
    averages = tf.train.ExponentialMovingAverage(0.9, step)
    with tf.control_dependencies([optimizer.apply_gradients([(total / 2, w)], step)]):
        train = averages.apply([w])
    session = open_session()
    for _ in range(3):
        session.run(zero)
        session.run(add, {x: ROWS[:4]})
        session.run(add, {x: ROWS[4:]})
        session.run(train)
    return session.run([w, averages.average(w), step])


def gan_with_a_gradient_penalty(tf, open_session):
    x = tf.placeholder(tf.float32, [None, 6])
    critic = tf.make_template(
        "critic", lambda x: tf.tanh(x @ weights(tf, "a", 6, 3)) @ weights(tf, "b", 3, 1)
    )
    with tf.variable_scope("generator"):
        fake = tf.sin(x) @ weights(tf, "g", 6, 6)
    mixed = 0.3 * x + 0.7 * fake
    slopes = tf.norm(tf.gradients(critic(mixed), mixed)[0], axis=1)
    fooled = tf.reduce_mean(critic(fake))
    loss = fooled - tf.reduce_mean(critic(x)) + tf.reduce_mean((slopes - 1) ** 2)
    steps = [
        tf.train.RMSPropOptimizer(0.1).minimize(cost, var_list=tf.trainable_variables(scope))
        for cost, scope in ((loss, "critic"), (-fooled, "generator"))
    ]
    session = open_session()
    session.graph.finalize()
    for step in steps * 2:
        session.run(step, {x: ROWS})
    return session.run([loss, tf.trainable_variables()], {x: ROWS})


def batch_norm_in_a_branch(tf, open_session):
    x, training = tf.placeholder(tf.float32, [None, 6]), tf.placeholder(tf.bool)
    hidden = x @ weights(tf, "w", 6, 6)
    moments, averages = tf.nn.moments(hidden, [0]), tf.train.ExponentialMovingAverage(0.5)

    def updated():
        with tf.control_dependencies([averages.apply(moments)]):
            return [tf.identity(each) for each in moments]

    mean, variance = tf.cond(training, updated, lambda: list(map(averages.average, moments)))
    y = tf.nn.batch_normalization(hidden, mean, variance, None, None, 1e-3)
    step = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean((y - x) ** 2))
    session = open_session()
    for _ in range(3):
        session.run(step, {x: ROWS, training: True})
    return session.run(y, {x: ROWS, training: False})


def greedy_decoding(tf, open_session):
    words = tf.placeholder(tf.int32, [None, None])
    table, mix = weights(tf, "table", 6, 4), weights(tf, "mix", 8, 4)

    def body(time, word, state, done, written):
        state = tf.tanh(tf.concat([tf.nn.embedding_lookup(table, word), state], 1) @ mix)
        best = tf.argmax(tf.matmul(state, table, transpose_b=True), 1, output_type=tf.int32)
        word = tf.where(done, tf.zeros_like(best), best)
        return time + 1, word, state, done | tf.equal(word, 1), written.write(time, word)

    start = tf.reduce_mean(tf.nn.embedding_lookup(table, words), 1)
    _, _, state, _, written = tf.while_loop(
        lambda time, word, state, done, _: (time < 4) & ~tf.reduce_all(done),
        body,
        [0, words[:, 0], start, words[:, 0] < 0, tf.TensorArray(tf.int32, 0, dynamic_size=True)],
    )
    step = tf.train.AdagradOptimizer(0.1).minimize(tf.reduce_sum(state**2))
    session, fetches = open_session(), [written.stack(), state, step]
    return [session.run(fetches, {words: WORDS})[:2] for _ in range(2)]


@functools.cache
def in_tensorflow(script):
    tf = tensorflow()
    with tf.Graph().as_default(), tf.Session() as session:
        return script(tf, lambda: session.run(tf.global_variables_initializer()) or session)


@pytest.mark.parametrize(
    "script", [accumulation, gan_with_a_gradient_penalty, batch_norm_in_a_branch, greedy_decoding]
)
@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        (1, None),
        (3, df.distribute.MirroredStrategy(shares=[1, 4, 2])),
        (2, df.distribute.PipelineStrategy(microbatches=2)),
    ],
    ids=["alone", "mirrored", "pipelined"],
)
def test_a_script_gives_tensorflows_numbers(script, devices, strategy, local_session):
    ours = script(df, lambda: local_session(devices=numpy_devices(devices), strategy=strategy))
    for a, b in zip(nest.flatten(ours), nest.flatten(in_tensorflow(script)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5, strict=True)
