"""Trains one model on devices that are not alike, each taking rows in proportion to its speed.

python examples/mixed_devices.py

It uses every GPU if there are several, and otherwise the best device beside a core that runs NumPy.
"""

import numpy as np

import dataflow as df

BATCH, CLASSES, STEPS = 256, 4, 41


def unlike_devices():
    gpus = [device for device in df.list_devices() if device.kind == "GPU"]
    if len(gpus) > 1:
        return len(gpus)
    best = df.LogicalDevice("GPU") if gpus else df.LogicalDevice("CPU", cores=1)
    return [best, df.LogicalDevice("CPU", cores=1, driver="numpy")]


def stripes(random):
    """Noisy images, each with stripes at one of four angles."""
    classes = random.integers(CLASSES, size=BATCH)
    angles = (classes * np.pi / CLASSES)[:, None, None]
    rows, columns = np.mgrid[:16, :16]
    phases = random.uniform(0, 2 * np.pi, (BATCH, 1, 1))
    waves = np.sin(rows * np.cos(angles) + columns * np.sin(angles) + phases)
    return (waves + random.normal(size=waves.shape))[..., None], classes


def main():
    df.set_random_seed(0)
    images, labels = df.placeholder(df.float32, [None, 16, 16, 1]), df.placeholder(df.int64, [None])
    filters = df.Variable(df.truncated_normal([5, 5, 1, 32], stddev=0.1))
    features = df.reduce_mean(df.nn.relu(df.nn.conv2d(images, filters, 1, "SAME")), [1, 2])
    logits = features @ df.Variable(df.truncated_normal([32, CLASSES], stddev=0.1))
    loss = df.reduce_mean(
        df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    )
    step = df.train.AdamOptimizer(0.02).minimize(loss)

    random = np.random.default_rng(0)
    strategy = df.distribute.MirroredStrategy(shares="auto")
    with df.Session(devices=unlike_devices(), strategy=strategy) as session:
        for number in range(STEPS):
            feeds = dict(zip((images, labels), stripes(random), strict=True))
            value, _ = session.run([loss, step], feeds)
            if number % 10 == 0:
                print(f"step {number}: loss {value:.4f}")
        plan = session.plan([loss, step], feeds)
        for device in session.devices:
            print(f"{device.name} ({device.driver}) takes {plan.shares[device.name]} rows")
        print(plan.explain(logits))


if __name__ == "__main__":
    main()
