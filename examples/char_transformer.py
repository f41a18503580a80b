"""Trains a small transformer on Python's language reference, and has it write more, by letter."""

import argparse
import re
from pydoc_data.topics import topics

import numpy as np

import dataflow as df

CONTEXT, WIDTH, HEADS, BLOCKS, BATCH = 32, 48, 4, 2, 16
ALPHABET = " abcdefghijklmnopqrstuvwxyz.,"


def encode(text):
    words = re.findall(r"[a-z.,]+", text.lower())
    return np.array([ALPHABET.index(letter) for letter in " ".join(words)])


def transformer(letters):
    """The logits of what follows each of [batch, length] letters, from it and those before."""
    places = df.range(df.shape(letters)[1])
    x = df.layers.Embedding(len(ALPHABET), WIDTH)(letters)
    x += df.layers.Embedding(CONTEXT, WIDTH)(places)
    for _ in range(BLOCKS):
        y = df.layers.LayerNormalization()(x)
        x += df.layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(y, y, use_causal_mask=True)
        y = df.layers.Dense(2 * WIDTH, "relu")(df.layers.LayerNormalization()(x))
        x += df.layers.Dense(WIDTH)(y)
    return df.layers.Dense(len(ALPHABET))(df.layers.LayerNormalization()(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="how many share each batch")
    parser.add_argument("--steps", type=int, default=1000, help="how many batches to train on")
    options = parser.parse_args()

    text = encode(" ".join(topics.values()))
    passages = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    training, test = np.split(passages, [len(passages) * 9 // 10])
    random = np.random.default_rng(0)

    df.set_random_seed(0)
    letters, following = (df.placeholder(df.int32, [None, None]) for _ in range(2))
    logits = transformer(letters)
    loss = df.losses.sparse_softmax_cross_entropy(following, logits)
    done = df.train.get_or_create_global_step()
    rate = df.train.linear_warmup(df.train.cosine_decay(0.01, done, options.steps), done, 10)
    step = df.train.AdamOptimizer(rate).minimize(loss, done)
    # The position is fed and the window's length is fixed, so one plan writes every letter.
    position = df.placeholder(df.int32, [])
    choice = df.random.categorical(logits[:, position] / 0.7, 1)

    def some(passages, count):
        chosen = passages[random.integers(len(passages), size=count)]
        return {letters: chosen[:, :-1], following: chosen[:, 1:]}

    with df.Session(devices=options.devices, strategy=df.distribute.MirroredStrategy()) as sess:
        print("Compiling the first step. A later run finds its kernels in a cache.")
        for number in range(1, options.steps + 1):
            value, _ = sess.run([loss, step], some(training, BATCH))
            if number == 1 or number % 100 == 0:
                print(f"step {number}: loss {value:.3f}")
        print(f"Test loss: {sess.run(loss, some(test, 256)):.3f} nats a letter")

        written = list(encode("the value of"))
        for _ in range(200):
            recent = written[-CONTEXT:]
            window = np.pad(recent, (0, CONTEXT - len(recent)))
            written.append(sess.run(choice, {letters: [window], position: len(recent) - 1}).item())
    print("".join(ALPHABET[letter] for letter in written))


if __name__ == "__main__":
    main()
