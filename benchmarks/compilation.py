"""How much is compiled while a small transformer trains on 200 lengths and writes 256 tokens.

python benchmarks/compilation.py [--lengths N] [--tokens N]
"""

import argparse
import os
import time

import numpy as np
import pyopencl as cl

import dataflow as df
from workers.session import LocalSession

VOCABULARY, WIDTH, HEADS, LONGEST = 50, 32, 2, 512


def language_model(tokens, longest):
    """The logits of each next token, from one causal layer."""
    rng = np.random.default_rng(0)

    def weights(*shape):
        return df.Variable(np.float32(rng.normal(size=shape) / np.sqrt(shape[0])))

    def normalised(x):
        centred = x - df.reduce_mean(x, -1, keepdims=True)
        return centred * df.rsqrt(df.reduce_mean(centred * centred, -1, keepdims=True) + 1e-5)

    length = df.shape(tokens)[1]
    x = df.gather(weights(VOCABULARY, WIDTH), tokens) + weights(longest, WIDTH)[:length]
    split = [-1, length, HEADS, WIDTH // HEADS]
    q, k, v = (
        df.transpose(df.reshape(x @ weights(WIDTH, WIDTH), split), [0, 2, 1, 3]) for _ in range(3)
    )
    visible = df.range(length)[:, None] >= df.range(length)
    scores = df.matmul(q, k, transpose_b=True) + (df.cast(visible, df.float32) - 1) * 1e9
    mixed = df.reshape(df.transpose(df.nn.softmax(scores) @ v, [0, 2, 1, 3]), [-1, length, WIDTH])
    x = normalised(x + mixed)
    return df.tanh(x @ weights(WIDTH, WIDTH)) @ weights(WIDTH, VOCABULARY)


def model(longest=LONGEST):
    """The tokens' and labels' placeholders, a training step, and the likeliest next token."""
    tokens, labels = (df.placeholder(df.int32, [None, None]) for _ in range(2))
    logits = language_model(tokens, longest)
    losses = df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    step = df.train.AdamOptimizer().minimize(df.reduce_mean(losses))
    return tokens, labels, step, df.argmax(logits[:, -1], -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    os.environ["DATAFLOW_DISABLE"] = os.environ.get("DATAFLOW_DISABLE", "") + ",kernel_cache"
    functions, build = [], cl.Program.build

    def counting(program, *arguments, **keywords):
        built = build(program, *arguments, **keywords)
        functions.append(built.num_kernels)
        return built

    def report(phase, start):
        seconds = time.perf_counter() - start
        print(f"{phase}: {len(functions)} programs, {sum(functions)} functions, {seconds:.0f} s")
        functions.clear()

    tokens, labels, step, following = model()
    rng = np.random.default_rng(0)
    with LocalSession() as session:
        cl.Program.build, start = counting, time.perf_counter()
        for length in rng.permutation(options.lengths) + 1:
            batch = rng.integers(VOCABULARY, size=(4, length + 1))
            session.run(step, {tokens: batch[:, :-1], labels: batch[:, 1:]})
        report(f"{options.lengths} lengths", start)
        text, start = [0], time.perf_counter()
        for _ in range(options.tokens):
            text += session.run(following, {tokens: [text]}).tolist()
        report(f"{options.tokens} tokens", start)


if __name__ == "__main__":
    main()
