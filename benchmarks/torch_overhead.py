"""What `df.torch.function` adds to a call, beside the same step built as a graph.

python -m benchmarks.torch_overhead [--layers 2 100]

The model is a stack of narrow dense layers under Adam, so the step itself takes little time.
"Its own run" is the function's converted graph, run straight through its Session.
"""

import argparse

import numpy as np
import torch

import dataflow as df
from benchmarks.overheads import median_seconds

ROWS, WIDTH = 16, 8
# In seconds, by the most parameter tensors that each holds for.
TARGETS = {20: 0.3e-3, 200: 1e-3}


def as_graph(layers, x, y):
    with df.Graph().as_default() as graph:
        hidden = inputs = df.placeholder(df.float32, [None, WIDTH])
        wanted = df.placeholder(df.float32, [None, WIDTH])
        for _ in range(layers):
            weight = df.Variable(df.random_normal([WIDTH, WIDTH], stddev=0.3))
            hidden = df.tanh(df.matmul(hidden, weight) + df.Variable(df.zeros([WIDTH])))
        loss = df.reduce_mean(df.square(hidden - wanted))
        fetches = loss, df.train.AdamOptimizer().minimize(loss)
    session = df.Session(graph=graph, devices=1)
    return lambda: session.run(fetches, {inputs: x, wanted: y})


def as_function(layers, x, y):
    pairs = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(layers)]
    model = torch.nn.Sequential(*(layer for pair in pairs for layer in pair))
    optimizer = torch.optim.Adam(model.parameters())

    @df.torch.function(devices=1)
    def step(x, y):
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    x, y = torch.from_numpy(x), torch.from_numpy(y)
    session, requests = step.session, []
    session.run = lambda *request: requests.append(request) or type(session).run(session, *request)
    step(x, y)
    del session.run
    return lambda: step(x, y), lambda: session.run(*requests[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 100])
    x, y = np.random.default_rng(0).normal(size=(2, ROWS, WIDTH)).astype(np.float32)
    print("| Parameter tensors | As a graph | Its own run | The call | Added | Target |")
    print("|---|---|---|---|---|---|")
    for layers in parser.parse_args().layers:
        call, run = as_function(layers, x, y)
        times = median_seconds({"graph": as_graph(layers, x, y), "run": run, "call": call})
        target = next((x for most, x in TARGETS.items() if 2 * layers <= most), np.nan)
        cells = [*times.values(), times["call"] - times["graph"], target]
        print(f"| {2 * layers} |", *(f"{x * 1e3:.2f} ms |" for x in cells))


if __name__ == "__main__":
    main()
