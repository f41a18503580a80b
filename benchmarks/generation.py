"""Greedy generation with SmolLM2-135M from ONNX, beside onnxruntime on the same cores.

    python -m benchmarks.generation [--cores N] [--driver intel] [--prompt P] [--tokens T]

Both have a key-value cache that grows, and must give the same tokens. They take turns, a whole text
at a time. Our first text also plans and compiles, so it is reported apart. Each later one has a
longer prompt, so that it meets lengths that no earlier one had.
"""

import argparse
import os
import time

import numpy as np
import onnxruntime

import dataflow as df
from examples import smollm2


def generate(step, prompt, count):
    """The new tokens, the seconds to the first, and the seconds for each of the others."""
    ids, length, tokens, times = prompt[None], 0, [], [time.perf_counter()]
    for _ in range(count):
        end = length + ids.shape[1]
        mask, positions = np.ones((1, end), np.int64), np.arange(length, end)[None]
        logits = step({"input_ids": ids, "attention_mask": mask, "position_ids": positions})
        ids, length = logits[:, -1:].argmax(-1), end
        tokens.append(ids.item())
        times.append(time.perf_counter())
    return tokens, times[1] - times[0], np.diff(times[1:])


def on_onnxruntime(path, cores):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]

    def text(prompt, count):
        cache = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}

        def step(arrays):
            logits, *presents = session.run(None, arrays | cache)
            cache.update(zip(cache, presents, strict=True))
            return logits

        return generate(step, prompt, count)

    return text


def on_dataflow(path, sess, capacity):
    cache = df.onnx.Cache(capacity)
    model = df.onnx.load(path, trainable=False, cache=cache)

    def step(arrays):
        return sess.run(model.outputs["logits"], {model.inputs[x]: arrays[x] for x in arrays})

    def text(prompt, count):
        sess.run(cache.reset)
        return generate(step, prompt, count)

    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--driver")
    parser.add_argument("--prompt", type=int, default=24, help="its length in tokens")
    parser.add_argument("--tokens", type=int, default=64, help="to generate in each text")
    parser.add_argument("--texts", type=int, default=3, help="after the first")
    parser.add_argument("--model", help="another decoder's file, with the same inputs")
    arguments = parser.parse_args()
    path, count = arguments.model or smollm2.exported(), arguments.tokens
    lengths = [arguments.prompt + text * count for text in range(arguments.texts + 1)]
    device = df.LogicalDevice("CPU", cores=arguments.cores, driver=arguments.driver)
    with df.Session(devices=[device]) as sess:
        ours = on_dataflow(path, sess, max(lengths[-1] + count, 2048))
        theirs, seconds = on_onnxruntime(path, arguments.cores), np.zeros(2)
        for number, length in enumerate(lengths):
            prompt = np.random.default_rng(number).integers(10, 100, length)
            found = ours(prompt, count), theirs(prompt, count)
            assert found[0][0] == found[1][0], "The tokens differ."
            a, b = (f"{first:6.2f} s, then {1 / each.mean():5.1f} /s" for _, first, each in found)
            print(f"prompt of {length:4}: first token in {a}    onnxruntime {b}")
            seconds += [each.sum() * bool(number) for _, _, each in found]
        a, b = arguments.texts * (count - 1) / seconds
        print(
            f"After the first text, on {sess.devices[0].driver}: {a:.1f} tokens a second, "
            f"onnxruntime {b:.1f} ({a / b:.2f}×)"
        )


if __name__ == "__main__":
    main()
