"""Learns word vectors from Python's language reference, with the table sharded over two servers.

python examples/word_embeddings.py [--steps N] [--backup-workers N | --asynchronous]

The model is skip-gram with negative sampling: a word's vector should agree with those of the words
around it, and not with words drawn at random. Nothing in it mentions a device.
"""

import argparse
import re
from collections import Counter
from pydoc_data.topics import topics

import numpy as np

import dataflow as df

WIDTH, WINDOW, NEGATIVES, BATCH = 64, 4, 5, 64


def read_text():
    """The vocabulary, commonest first, and the text as positions in it."""
    words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
    vocabulary = [word for word, count in Counter(words).most_common() if count > 1]
    position = {word: number for number, word in enumerate(vocabulary)}
    return vocabulary, np.array([position[word] for word in words if word in position])


def batches(text, random):
    """Words, each with one neighbour followed by some random words."""
    frequency = np.bincount(text) / len(text)
    # The commonest words say little about their neighbours, so most of their uses are left out.
    text = text[random.random(len(text)) < np.sqrt(3e-4 / frequency[text])]
    while True:
        places = random.integers(WINDOW, len(text) - WINDOW, BATCH)
        offsets = random.integers(1, WINDOW + 1, BATCH) * random.choice([-1, 1], BATCH)
        strangers = random.choice(text, (BATCH, NEGATIVES))
        yield text[places], np.column_stack([text[places + offsets], strangers])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=6000)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--backup-workers", type=int, default=0)
    mode.add_argument("--asynchronous", action="store_true")
    arguments = parser.parse_args()

    vocabulary, text = read_text()
    df.set_random_seed(0)
    words = df.placeholder(df.int64, [None])
    candidates = df.placeholder(df.int64, [None, 1 + NEGATIVES])
    shape = [len(vocabulary), WIDTH]
    vectors = df.Variable(df.random_uniform(shape, -0.1, 0.1), name="vectors")
    contexts = df.Variable(df.zeros(shape), name="contexts")
    own = df.reshape(df.gather(vectors, words), [-1, 1, WIDTH])
    agreement = df.reduce_sum(own * df.gather(contexts, candidates), 2)
    signs = df.constant([1.0] + [-1.0] * NEGATIVES)
    loss = df.reduce_mean(df.reduce_sum(df.nn.softplus(-signs * agreement), 1))
    step = df.train.GradientDescentOptimizer(8.0).minimize(loss)

    strategy = df.distribute.ParameterServerStrategy(
        servers=2, synchronous=not arguments.asynchronous, backup_workers=arguments.backup_workers
    )
    devices = [df.LogicalDevice("CPU")] * (4 + arguments.backup_workers)
    source = batches(text, np.random.default_rng(0))
    with df.Session(devices=devices, strategy=strategy) as session:
        plan = session.plan([loss, step], dict(zip([words, candidates], next(source), strict=True)))
        print(f"{len(text):,} words of text, {len(vocabulary):,} of them distinct.")
        print(plan.explain(vectors))
        moved, held = sum(x.bytes for x in plan.transfers), 2 * 4 * len(vocabulary) * WIDTH
        print(f"The tables hold {held:,} bytes, and a step moves {moved:,}.\n")
        losses = []
        for number in range(1, arguments.steps + 1):
            feeds = dict(zip([words, candidates], next(source), strict=True))
            losses.append(session.run([loss, step], feeds)[0])
            if number == 1 or number % max(arguments.steps // 5, 1) == 0:
                print(f"step {number}: loss {np.mean(losses[-50:]):.3f}")
        table = session.run(vectors)

    table /= np.linalg.norm(table, axis=1, keepdims=True)
    print()
    for word in ("true", "integer", "loop", "exception", "left"):
        nearest = np.argsort(-table @ table[vocabulary.index(word)])[1:7]
        print(f"nearest to {word}: {', '.join(vocabulary[x] for x in nearest)}")


if __name__ == "__main__":
    main()
