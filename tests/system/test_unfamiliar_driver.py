"""Training on Mesa's rusticl, whose clFinish may return before the work is done."""

import subprocess
import sys

import numpy as np

import dataflow as df
from workers.session import LocalSession


def trained(open_session, devices):
    """Every variable, read straight after each step: by a run, and as a Saver reads it."""
    rng = np.random.default_rng(0)
    df.set_random_seed(0)
    x, y = df.placeholder(df.float32, [None, 24]), df.placeholder(df.int32, [None])
    logits = df.layers.Dense(5)(df.layers.Dense(16, activation="tanh")(x))
    loss = df.losses.sparse_softmax_cross_entropy(y, logits)
    step = df.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
    variables, seen = df.global_variables(), []
    with open_session(devices=devices, strategy=df.distribute.MirroredStrategy()) as session:
        for _ in range(25):
            session.run(step, {x: rng.normal(size=(11, 24)), y: rng.integers(5, size=11)})
            read = session._read_variables([each.op.name for each in variables])
            seen.append(np.concatenate([*read.values(), *session.run(variables)], axis=None))
        return np.array(seen), [device.driver for device in session.devices]


def test_each_variable_is_current_straight_after_each_step(rusticl, tmp_path):
    expected, _ = trained(LocalSession, [df.LogicalDevice("CPU", driver="numpy")])
    command = [sys.executable, "-m", "tests.system.test_unfamiliar_driver", tmp_path / "seen.npy"]
    done = subprocess.run(command, env=rusticl, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "seen.npy"), expected, rtol=1e-3, atol=1e-5)


def test_sign_and_relu_of_bytes_compile(rusticl):
    script = """
import numpy as np, dataflow as df
x, values = df.placeholder(df.int8, [256]), np.arange(-128, 128, dtype=np.int8)
with df.Session(devices=["GPU:0"]) as session:
    found = session.run([df.sign(x), df.nn.relu(x)], {x: values})
np.testing.assert_array_equal(found, [np.sign(values), np.maximum(values, 0)])
"""
    quick = rusticl | {"DATAFLOW_DISABLE": "ray,self_test,calibration"}
    subprocess.run([sys.executable, "-c", script], env=quick, check=True, timeout=300)


if __name__ == "__main__":
    seen, drivers = trained(df.Session, [df.LogicalDevice("GPU", index=0)] * 2)
    assert drivers == ["rusticl"] * 2
    np.save(sys.argv[1], seen)
