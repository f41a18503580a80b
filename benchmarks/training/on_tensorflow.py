"""TensorFlow: MirroredStrategy over two logical CPUs, under `tf.function`, with oneDNN.

With no argument it is one device with two threads. Adam is the fused op, which is faster than
Keras's. Batch statistics are each replica's own, as by default, which allows the fused op too.
"""

from __future__ import annotations

import math
import sys
from functools import partial

import tensorflow as tf

from benchmarks.training import workloads
from benchmarks.training.trainers import Step, Trainer
from benchmarks.training.workloads import NORM_EPSILON, NORM_MOMENTUM, Workload, is_trained

_ON_READ = {
    "synchronization": tf.VariableSynchronization.ON_READ,
    "aggregation": tf.VariableAggregation.MEAN,
}


class Layers:
    relu = staticmethod(tf.nn.relu)

    def __init__(self, arrays: workloads.Arrays) -> None:
        self.w = {
            name: tf.Variable(array) if is_trained(name) else tf.Variable(array, False, **_ON_READ)
            for name, array in arrays.items()
        }

    def dense(self, x, name):
        rows = tf.reshape(x, [-1, x.shape[-1]]) @ self.w[f"{name}.kernel"]
        return tf.reshape(tf.nn.bias_add(rows, self.w[f"{name}.bias"]), [*x.shape[:-1], -1])

    def conv(self, x, name, stride=1):
        y = tf.nn.conv2d(x, self.w[f"{name}.kernel"], stride, "SAME")
        return tf.nn.bias_add(y, self.w[f"{name}.bias"]) if f"{name}.bias" in self.w else y

    def batch_norm(self, x, name):
        y, *statistics = tf.compat.v1.nn.fused_batch_norm(
            x, self.w[f"{name}.scale"], self.w[f"{name}.offset"], epsilon=NORM_EPSILON
        )
        for part, value in zip(("mean", "variance"), statistics, strict=True):
            running = self.w[f"{name}.{part}"]
            running.assign(running * NORM_MOMENTUM + value * (1 - NORM_MOMENTUM))
        return y

    def layer_norm(self, x, name):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        offset, scale = self.w[f"{name}.offset"], self.w[f"{name}.scale"]
        return tf.nn.batch_normalization(x, mean, variance, offset, scale, NORM_EPSILON)

    def embed(self, tokens, name):
        return tf.gather(self.w[f"{name}.table"], tokens) + self.w[f"{name}.positions"]

    def attend(self, q, k, v, heads):
        shape = q.shape
        split = [*shape[:2], heads, shape[2] // heads]
        q, k, v = (tf.transpose(tf.reshape(x, split), [0, 2, 1, 3]) for x in (q, k, v))
        weights = tf.nn.softmax(tf.matmul(q * split[-1] ** -0.5, k, transpose_b=True))
        return tf.reshape(tf.transpose(weights @ v, [0, 2, 1, 3]), shape)

    def gelu(self, x):
        # tf.nn.gelu takes the cube with `pow`, which is slower.
        return 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def max_pool(self, x):
        return tf.nn.max_pool2d(x, 2, 2, "VALID")

    def flatten(self, x):
        return tf.reshape(x, [x.shape[0], -1])

    def mean(self, x, axes):
        return tf.reduce_mean(x, axes)


def build(strategy: tf.distribute.Strategy, workload: Workload) -> Step:
    with strategy.scope():
        layers = Layers(workload.arrays())
        adam = tf.compat.v1.train.AdamOptimizer(
            workload.learning_rate, epsilon=workloads.ADAM_EPSILON
        )
    trained = [x for name, x in layers.w.items() if is_trained(name)]

    def replica(x, labels):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                labels, workload.logits(layers, x)
            )
            loss = tf.reduce_sum(losses) / workload.batch
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, trained))
        adam.apply_gradients(zip(gradients, trained, strict=True))
        return loss

    @tf.function
    def step(batch):
        return strategy.reduce("SUM", strategy.run(replica, batch), None)

    def share(batch, context):
        count, own = context.num_replicas_in_sync, context.replica_id_in_sync_group
        return tuple(tf.split(array, count)[own] for array in batch)

    batches = [
        strategy.experimental_distribute_values_from_function(partial(share, batch))
        for batch in workload.batches()
    ]
    return lambda number: step(batches[number % len(batches)]).numpy()


if __name__ == "__main__":
    mirrored = bool(sys.argv[1:])
    tf.config.threading.set_inter_op_parallelism_threads(2)
    tf.config.threading.set_intra_op_parallelism_threads(1 if mirrored else 2)
    strategy = tf.distribute.get_strategy()
    if mirrored:
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    Trainer(partial(build, strategy)).serve()
