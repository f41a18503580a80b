"""Seeded variables whose first release's values are in `initial_values_v1.json`.

With that release on the path, running this file prints them.
"""

import json

import numpy as np

import dataflow as df

SHAPE = (3, 67, 41)
# Spread over the whole variable.
POSITIONS = np.arange(0, np.prod(SHAPE), 521)


def variables():
    df.set_random_seed(7)
    made = df.initializers
    values = {
        "uniform": lambda: made.glorot_uniform()(SHAPE),
        "normal": lambda: made.random_normal(1.5, 0.02, seed=3)(SHAPE),
        "truncated": lambda: made.he_normal()(SHAPE),
        "float64": lambda: df.truncated_normal(SHAPE, dtype=df.float64),
        "float16": lambda: df.truncated_normal(SHAPE, 0.5, 0.1, dtype=df.float16),
        "integers": lambda: df.random_uniform(SHAPE, -5, 1000, df.int32),
        "divided": lambda: df.random_normal(SHAPE) / 7.0,
        "exponential": lambda: df.exp(df.random_normal(SHAPE)),
        "moved": lambda: df.concat(
            [df.transpose(df.random_normal([40, 67, 3]))[:, ::-1], df.ones([3, 67, 1])], 2
        ),
        "multiplied": lambda: df.matmul(df.random_uniform([3, 67, 50]), df.ones([3, 50, 41])),
    }
    return {name: df.Variable(value, name=name) for name, value in values.items()}


def samples(session, variables):
    """Some of each one's elements, as it starts and once it has been initialised again."""
    first = session.run(variables)
    session.run(df.global_variables_initializer())
    both = first, session.run(variables)
    return {x: [each[x].reshape(-1)[POSITIONS].tolist() for each in both] for x in variables}


if __name__ == "__main__":
    rows = samples(df.Session(devices=[df.LogicalDevice("CPU", driver="numpy")]), variables())
    print("{\n" + ",\n".join(f'"{name}": {json.dumps(x)}' for name, x in rows.items()) + "\n}")
