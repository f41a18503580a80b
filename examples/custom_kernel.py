"""Trains a small network through an activation that is written in OpenCL C.

The activation is softsign, x / (1 + |x|). One kernel computes it and another its gradient.
"""

import numpy as np

import dataflow as df

SOURCE = """
kernel void softsign(global const float *x, global float *y)
{
    const size_t i = get_global_id(0);
    y[i] = x[i] / (1 + fabs(x[i]));
}

kernel void softsign_gradient(global const float *grad, global const float *x, global float *dx)
{
    const size_t i = get_global_id(0);
    const float scale = 1 + fabs(x[i]);
    dx[i] = grad[i] / (scale * scale);
}
"""

softsign_gradient = df.custom_kernel(
    SOURCE, shape=lambda grad, x: x, function="softsign_gradient", batched=[0, 1]
)
softsign = df.custom_kernel(
    SOURCE,
    shape=lambda x: x,
    function="softsign",
    gradient=lambda grad, y, x: softsign_gradient(grad, x),
    batched=[0],
)


def train(sess: df.Session, steps: int = 300) -> float:
    """Fit a sine wave, and give the last mean squared error."""
    df.set_random_seed(0)
    x = df.placeholder(df.float32, [None, 1])
    w1, b1, w2 = (df.Variable(df.random_normal(shape)) for shape in ([1, 16], [16], [16, 1]))
    loss = df.reduce_mean(df.square(softsign(x @ w1 + b1) @ w2 - df.sin(x)))
    step = df.train.AdamOptimizer(0.05).minimize(loss)
    feeds = {x: np.linspace(-3, 3, 101)[:, None]}
    for number in range(steps):
        error, _ = sess.run([loss, step], feeds)
        if number % 100 == 0:
            print(f"step {number}: error {error:.4f}")
    return float(error)


if __name__ == "__main__":
    with df.Session() as session:
        print(f"final error {train(session):.4f}")
