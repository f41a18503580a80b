"""TensorFlow 1's cells against its fused ops, since it lost its own cells with Keras 2."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.rows.row import tensorflow
from tests.dataflow.train.peers import assert_close

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 4, 2)).astype(np.float32)
STATES = RNG.normal(size=(2, 3, 5)).astype(np.float32)
LENGTHS = [4, 0, 2]
cells = df.nn.rnn_cell


def test_an_lstm_step(run):
    with df.variable_scope("net", initializer=df.random_normal_initializer()):
        _, state = cells.LSTMCell(5, True, 0.5)(X[:, 0], cells.LSTMStateTuple(*STATES))
    kernel, bias, forget, admit, show = run(df.trainable_variables())
    theirs = tensorflow().raw_ops.LSTMBlockCell(
        x=X[:, 0],
        cs_prev=STATES[0],
        h_prev=STATES[1],
        w=kernel,
        b=bias,
        wci=admit,
        wcf=forget,
        wco=show,
        cell_clip=0.5,
        use_peephole=True,
    )
    assert_close(run(state), [theirs.cs, theirs.h])


def test_a_gru_step(run):
    output, _ = cells.GRUCell(5)(X[:, 0], STATES[0])
    weights = dict(zip(("w_ru", "b_ru", "w_c", "b_c"), run(df.trainable_variables()), strict=True))
    theirs = tensorflow().raw_ops.GRUBlockCell(x=X[:, 0], h_prev=STATES[0], **weights)
    assert_close(run(output), theirs.h)
    assert (weights["b_ru"] == 1).all()


def test_a_loop_stops_each_row_at_its_length(run):
    x = df.placeholder(df.float32, [None, None, 2])
    outputs, last = df.nn.dynamic_rnn(cells.BasicRNNCell(5), x, LENGTHS, STATES[0])
    kernel, bias = run(df.trainable_variables())
    expected, states = np.zeros((3, 4, 5)), STATES[0].copy()
    for row, length in enumerate(LENGTHS):
        for t in range(length):
            expected[row, t] = states[row] = np.tanh(np.r_[X[row, t], states[row]] @ kernel + bias)
    assert outputs.shape == (3, None, 5)
    assert_close(run([outputs, last], {x: X}), [expected, states])


def test_a_loop_equals_its_unrolling_with_gradients(run):
    def stack():
        return cells.MultiRNNCell([cells.DropoutWrapper(cells.BasicLSTMCell(3)), cells.GRUCell(2)])

    x = df.constant(X)
    with df.variable_scope("net"):
        looped = df.nn.dynamic_rnn(stack(), x, LENGTHS, dtype=df.float32)
    with df.variable_scope("net", reuse=True):
        rows, last = df.nn.static_rnn(stack(), df.unstack(x, axis=1), sequence_length=LENGTHS)
    weights = df.trainable_variables()
    assert weights[0].name == "net/rnn/multi_rnn_cell/cell_0/basic_lstm_cell/kernel:0"
    assert len(weights) == 6
    both = [
        (
            outputs,
            state,
            df.gradients(df.reduce_sum(outputs**2) + df.reduce_sum(state[0].c), [x, *weights]),
        )
        for outputs, state in (looped, (df.stack(rows, 1), last))
    ]
    assert_close(*run(both))


def test_the_backward_pass_begins_at_each_rows_own_end(run):
    cell = cells.GRUCell(2)
    (_, back), (_, last) = df.nn.bidirectional_dynamic_rnn(cell, cell, X, LENGTHS)
    alone, state = df.nn.dynamic_rnn(cell, X[2:, 1::-1])
    assert_close(run([back[2, :2], last[2]]), run([alone[0, ::-1], state[0]]))
    assert not run(back[2, 2:]).any()


def test_dropout_in_a_loop_draws_afresh_at_each_step(run):
    cell = cells.DropoutWrapper(cells.BasicRNNCell(50), output_keep_prob=0.5)
    kept = run(df.nn.dynamic_rnn(cell, X)[0]) != 0
    assert kept.mean() == pytest.approx(0.5, abs=0.1)
    assert (kept[:, 0] != kept[:, 1]).any()


@pytest.mark.parametrize("is_looped", [False, True])
def test_a_cell_of_ones_own_may_call_get_variable(is_looped, run):
    class Summing(cells.RNNCell):
        state_size = output_size = 2

        def __call__(self, inputs, state):
            total = state + inputs * df.get_variable("scale", initializer=2.0)
            return total, total

    apply, x = (df.nn.dynamic_rnn, X) if is_looped else (df.nn.static_rnn, df.unstack(X, axis=1))
    assert_close(run(apply(Summing(), x)[1]), 2 * X.sum(1))
