"""Trains a model that is larger than either device's memory, with no hints about where it goes.

python examples/model_parallel.py
"""

import numpy as np

import dataflow as df

WIDTH, LAYERS, BATCH = 512, 12, 32
LIMIT = 22 << 20  # the weights and their momentum alone take 24 MiB


def main():
    df.set_random_seed(0)
    x = hidden = df.placeholder(df.float32, [None, WIDTH])
    target = df.placeholder(df.float32, [None, WIDTH])
    weights = []
    for layer in range(LAYERS):
        with df.name_scope(f"layer{layer}"):
            weights.append(df.Variable(df.truncated_normal([WIDTH, WIDTH], stddev=0.01), name="w"))
            hidden += df.tanh(df.matmul(hidden, weights[-1]))
    loss = df.reduce_mean(df.square(hidden - target))
    step = df.train.MomentumOptimizer(0.1, 0.9).minimize(loss)

    examples = np.random.default_rng(0).standard_normal((BATCH, WIDTH), np.float32)
    feeds = {x: examples, target: np.roll(examples, 1, axis=1)}
    if any(device.kind == "GPU" for device in df.list_devices()):
        device = df.LogicalDevice("GPU", index=0, memory_limit=LIMIT)
    else:
        device = df.LogicalDevice("CPU", memory_limit=LIMIT)

    with df.Session(devices=[device]) as session:
        try:
            session.run([loss, step], feeds)
        except df.errors.ResourceExhaustedError as error:
            print(f"One device refuses it:\n{error}\n")

    with df.Session(devices=[device, device]) as session:
        plan = session.plan([loss, step], feeds)
        print("Two devices share it:")
        for each in session.devices:
            held = [w.op.name for w in weights if plan.device_of(w) == each.name]
            print(f"  {each.name}: {', '.join(held)}")
        print(f"  {sum(x.bytes for x in plan.transfers):,} bytes cross between them in a step.")
        print(f"  {plan.explain(weights[-1])}\n")
        for number in range(31):
            value, _ = session.run([loss, step], feeds)
            if number % 10 == 0:
                print(f"step {number}: loss {value:.4f}")


if __name__ == "__main__":
    main()
