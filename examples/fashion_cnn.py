"""Trains a convolutional network with batch normalisation on Fashion-MNIST, by `Model.fit`.

Press Ctrl-C at any time. The same command carries on from that step, on any number of devices.
"""

import argparse
from pathlib import Path

import dataflow as df

BATCH = 128


def pictures(folder, part):
    files = f"{part}-images-idx3-ubyte.gz", f"{part}-labels-idx1-ubyte.gz"
    return df.data.Dataset.from_idx(*(folder / name for name in files))


def network():
    model = df.Sequential([df.Input([28, 28]), df.layers.Reshape([28, 28, 1])])
    model.add(df.layers.Rescaling(1 / 255))
    for channels in (16, 32):
        model.add(df.layers.Conv2D(channels, 3, padding="same", use_bias=False))
        model.add(df.layers.BatchNormalization(momentum=0.9))
        model.add(df.layers.ReLU())
        model.add(df.layers.MaxPooling2D())
    model.add(df.layers.Flatten())
    model.add(df.layers.Dense(128, "relu"))
    model.add(df.layers.Dense(10, "softmax"))
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="how many share each batch")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="the folder of IDX files (default: that of Debian's dataset-fashion-mnist)",
    )
    parser.add_argument("--output", type=Path, default=Path("runs/fashion"))
    options = parser.parse_args()

    training = pictures(options.data, "train")
    training = training.shuffle(len(training)).batch(BATCH).prefetch()
    test = pictures(options.data, "t10k").batch(500)

    df.set_random_seed(0)
    model = network()
    step = df.train.get_or_create_global_step()
    rate = df.train.cosine_decay(0.003, step, options.epochs * len(training))
    model.compile(
        df.train.AdamOptimizer(rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    history = model.fit(
        training,
        epochs=options.epochs,
        validation_data=test,
        verbose=1,
        checkpoint_dir=options.output,
        logdir=options.output,
        devices=options.devices,
        strategy=df.distribute.MirroredStrategy(),
    )
    print(f"Test accuracy: {history.history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    main()
