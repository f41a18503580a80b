"""Tells three species of iris apart with a small network and RMSProp, in TensorFlow 1's style."""

import argparse

import numpy as np
from mlxtend.data import iris_data

import dataflow as df


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="how many share each batch")
    devices = parser.parse_args().devices

    flowers, species = iris_data()
    is_test = np.arange(len(species)) % 5 == 0
    flowers = (flowers - flowers[~is_test].mean(0)) / flowers[~is_test].std(0)

    df.set_random_seed(0)
    x, y = df.placeholder(df.float32, [None, 4]), df.placeholder(df.int64, [None])
    logits = df.layers.dense(df.layers.dense(x, 16, df.nn.relu), 3)
    loss = df.losses.sparse_softmax_cross_entropy(y, logits)
    step = df.train.RMSPropOptimizer(0.01).minimize(loss)
    accuracy, count = df.metrics.accuracy(y, df.argmax(logits, 1))

    with df.Session(devices=devices, strategy=df.distribute.MirroredStrategy()) as sess:
        for number in range(1, 201):
            value, _ = sess.run([loss, step], {x: flowers[~is_test], y: species[~is_test]})
            if number % 50 == 0:
                print(f"step {number}: loss {value:.4f}")
        sess.run(count.op, {x: flowers[is_test], y: species[is_test]})
        print(f"Test accuracy: {sess.run(accuracy):.1%}")


if __name__ == "__main__":
    main()
