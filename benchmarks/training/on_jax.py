"""JAX: one `jit` of the whole step, with donated state and the batch sharded over two CPU devices.

With no argument it is one device with both cores.
"""

from __future__ import annotations

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.training import workloads
from benchmarks.training.trainers import Step, Trainer
from benchmarks.training.workloads import NORM_EPSILON, NORM_MOMENTUM, Workload, is_trained


class Layers:
    relu, gelu, mean = map(staticmethod, (jax.nn.relu, jax.nn.gelu, jnp.mean))

    def __init__(self, trained, running) -> None:
        self.w, self.running = trained, dict(running)

    def dense(self, x, name):
        rows = x.reshape(-1, x.shape[-1]) @ self.w[f"{name}.kernel"] + self.w[f"{name}.bias"]
        return rows.reshape(*x.shape[:-1], -1)

    def conv(self, x, name, stride=1):
        filters, layouts = self.w[f"{name}.kernel"], ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, filters, (stride,) * 2, "SAME", dimension_numbers=layouts)
        return y + self.w[f"{name}.bias"] if f"{name}.bias" in self.w else y

    def batch_norm(self, x, name):
        y, *statistics = self._normalised(x, name, (0, 1, 2))
        for part, value in zip(("mean", "variance"), statistics, strict=True):
            old = self.running[f"{name}.{part}"]
            self.running[f"{name}.{part}"] = old + (value.ravel() - old) * (1 - NORM_MOMENTUM)
        return y

    def layer_norm(self, x, name):
        return self._normalised(x, name, (-1,))[0]

    def _normalised(self, x, name, axes):
        """With both moments from one pass, as Flax has it."""
        mean = x.mean(axes, keepdims=True)
        variance = jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0)
        factor = lax.rsqrt(variance + NORM_EPSILON) * self.w[f"{name}.scale"]
        return (x - mean) * factor + self.w[f"{name}.offset"], mean, variance

    def embed(self, tokens, name):
        return self.w[f"{name}.table"][tokens] + self.w[f"{name}.positions"]

    def attend(self, q, k, v, heads):
        split = (x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v))
        return jax.nn.dot_product_attention(*split).reshape(q.shape)

    def max_pool(self, x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def flatten(self, x):
        return x.reshape(len(x), -1)


def build(workload: Workload) -> Step:
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    adam = optax.adam(workload.learning_rate, eps=workloads.ADAM_EPSILON)

    def loss_of(trained, running, x, labels):
        layers = Layers(trained, running)
        logits = workload.logits(layers, x)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), layers.running

    @partial(jax.jit, donate_argnums=0, out_shardings=whole)
    def update(state, batch):
        trained, running, moments = state
        (loss, running), grads = jax.value_and_grad(loss_of, has_aux=True)(trained, running, *batch)
        changes, moments = adam.update(grads, moments)
        return (optax.apply_updates(trained, changes), running, moments), loss

    running = workload.arrays()
    trained = {name: running.pop(name) for name in list(running) if is_trained(name)}
    state = jax.device_put((trained, running, adam.init(trained)), whole)
    batches = [jax.device_put(batch, split) for batch in workload.batches()]

    def step(number: int) -> float:
        nonlocal state
        state, loss = update(state, batches[number % len(batches)])
        return float(loss)

    return step


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 1)
    Trainer(build).serve()
