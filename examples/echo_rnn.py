"""Teaches a recurrent network, with Adagrad, to repeat a stream of bits three steps late.

The stream is cut into windows. Gradients stop at a window's edge, but the state is fed on to the
next one, so that its first bits can be echoed too.
"""

import argparse

import numpy as np

import dataflow as df

DELAY, WINDOW, STREAMS, UNITS = 3, 8, 32, 16


def windows(count, random):
    """Pairs of bits and their echo, each [streams, window]."""
    bits = random.integers(2, size=(STREAMS, DELAY + count * WINDOW))
    return zip(np.hsplit(bits[:, DELAY:], count), np.hsplit(bits[:, :-DELAY], count), strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="how many share each batch")
    devices = parser.parse_args().devices

    df.set_random_seed(0)
    bits, echo = df.placeholder(df.int32, [None, WINDOW]), df.placeholder(df.int32, [None, WINDOW])
    before = df.placeholder(df.float32, [None, UNITS])
    cell = df.nn.rnn_cell.BasicRNNCell(UNITS)
    outputs, after = df.nn.dynamic_rnn(cell, df.one_hot(bits, 2), initial_state=before)
    logits = df.layers.dense(outputs, 2)
    loss = df.losses.sparse_softmax_cross_entropy(echo, logits)
    step = df.train.AdagradOptimizer(0.3).minimize(loss)
    is_right = df.equal(df.argmax(logits, 2, output_type=df.int32), echo)

    random, state = np.random.default_rng(0), np.zeros((STREAMS, UNITS))
    with df.Session(devices=devices, strategy=df.distribute.MirroredStrategy()) as sess:
        for number, (x, y) in enumerate(windows(120, random), 1):
            value, state, _ = sess.run([loss, after, step], {bits: x, echo: y, before: state})
            if number % 30 == 0:
                print(f"step {number}: loss {value:.4f}")
        marks = []
        for x, y in windows(11, random):
            mark, state = sess.run([is_right, after], {bits: x, echo: y, before: state})
            marks.append(mark)
    # The first window echoes bits that the network was not given.
    print(f"Test accuracy: {np.mean(marks[1:]):.1%}")


if __name__ == "__main__":
    main()
