"""SmolLM2-135M's `generate` through `torch.compile`, beside transformers alone on the same cores.

    python -m benchmarks.torch_generation [--cores N] [--driver intel] [--prompt P] [--tokens T]

Both are in float32, with a key-value cache that grows, and must give the same tokens. They take
turns, a whole text at a time. Our first text also traces, plans and compiles, so it is reported
apart. Each later one has a longer prompt, so that it meets lengths that no earlier one had.
"""

import argparse
import os
import time

import numpy as np
import torch
import transformers

import dataflow as df
from dataflow.torch.backend import compile_graph


class Clock(transformers.generation.BaseStreamer):
    """`generate` gives it the prompt, and then each token."""

    def __init__(self):
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def generate(model, forward, prompt, count):
    """The tokens, the seconds to the first, and the seconds for each of the others."""
    model.forward, clock = forward, Clock()
    settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    mask = torch.ones_like(prompt)
    tokens = model.generate(prompt, attention_mask=mask, streamer=clock, **settings)
    return tokens, clock.times[1] - clock.times[0], np.diff(clock.times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--driver")
    parser.add_argument("--prompt", type=int, default=24, help="its length in tokens")
    parser.add_argument("--tokens", type=int, default=64, help="to generate in each text")
    parser.add_argument("--texts", type=int, default=3, help="after the first")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    options = {"devices": [df.LogicalDevice("CPU", cores=arguments.cores, driver=arguments.driver)]}
    eager = model.forward
    ours = torch.compile(eager, backend=compile_graph, dynamic=True, options=options)
    count, seconds = arguments.tokens, np.zeros(2)
    torch.set_num_threads(arguments.cores)
    for number in range(arguments.texts + 1):
        length = arguments.prompt + number * count
        prompt = torch.from_numpy(np.random.default_rng(number).integers(10, 100, (1, length)))
        found = [generate(model, forward, prompt, count) for forward in (ours, eager)]
        assert torch.equal(found[0][0], found[1][0]), "The tokens differ."
        a, b = (f"{first:6.2f} s, then {1 / each.mean():5.1f} /s" for _, first, each in found)
        print(f"prompt of {length:4}: first token in {a}    transformers {b}", flush=True)
        seconds += [each.sum() * bool(number) for _, _, each in found]
    a, b = arguments.texts * (count - 1) / seconds
    print(f"After the first text: {a:.1f} tokens a second, transformers {b:.1f} ({a / b:.2f}×)")


if __name__ == "__main__":
    main()
