"""Where people run it from. `tests/workers/cluster/test_processes.py` has plain scripts."""

import os
import re
import signal
import subprocess
import sys

import pytest

ENVIRONMENT = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")}

MODEL = """
import numpy as np
import dataflow as df

x = np.random.default_rng(0).normal(size=(64, 4))
y = (x.sum(1) > 0).astype(int)
df.set_random_seed(0)
model = df.Sequential(
    [df.Input([4]), df.layers.Dense(2, "softmax")],
    devices=[df.LogicalDevice("CPU", driver="numpy")] * 2,
    strategy=df.distribute.MirroredStrategy(),
)
model.compile(df.train.AdamOptimizer(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
"""

LOADER = f"""{MODEL}
import sys, torch
rows = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
loader = torch.utils.data.DataLoader(rows, 8, shuffle=True, num_workers=2)
test = torch.utils.data.DataLoader(rows, 32, num_workers=1, persistent_workers=True)
model.fit(loader, validation_data=test, epochs=int(sys.argv[1]), verbose=2, checkpoint_dir="saved")
assert model.predict(test).shape == (64, 2) and model.evaluate(test)[1] > 0.9
"""


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import dataflow as df; df.Session; import workers; workers.mine", "no attribute 'mine'"),
        ("import workers, dataflow as df; df.Session", "ImportError"),
    ],
)
def test_importing_both_a_users_workers_and_ours_names_the_file(code, said, tmp_path):
    (tmp_path / "workers.py").write_text("mine = 1")
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert re.search(f"{said}.*{tmp_path}/workers.py has the name of", done.stderr)


@pytest.mark.long
def test_a_pytorch_loader_with_processes_feeds_a_fit_through_ctrl_c(tmp_path):
    def start(epochs):
        return subprocess.Popen(
            [sys.executable, "-uc", LOADER, str(epochs)],
            cwd=tmp_path,
            env=ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    with start(10**6) as first:
        assert first.stdout.readline().startswith("Epoch 1/"), first.stderr.read()
        os.killpg(first.pid, signal.SIGINT)
        said = first.communicate(timeout=120)[1]
    steps = int(re.search(r"KeyboardInterrupt: Saved saved/fit-(\d+)", said)[1])
    with start(steps // 8 + 3) as second:
        printed, said = second.communicate(timeout=300)
    assert second.returncode == 0 and printed.startswith(f"Resuming from saved/fit-{steps} "), said


@pytest.fixture
def notebook(tmp_path):
    """Runs a cell in a real kernel, and gives its outputs. Printing "stop me" interrupts it."""
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=tmp_path, env=ENVIRONMENT)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)

    def run(cell):
        outputs = []

        def collect(message):
            content = message["content"]
            if "stop me" in content.get("text", ""):
                manager.interrupt_kernel()
            elif message["msg_type"] not in ("status", "execute_input"):
                outputs.append(str(content.get("data") or content))

        client.execute_interactive(cell, output_hook=collect, timeout=300)
        return " ".join(outputs)

    yield run
    client.stop_channels()
    manager.shutdown_kernel()


@pytest.mark.long
def test_cells_are_run_again_and_interrupted(notebook):
    for _ in range(2):
        shown = notebook(MODEL + "model.fit(x, y, epochs=2);")
        assert "Epoch 2/2" in shown and "stderr" not in shown
    interrupted = notebook(
        "class Ask(df.callbacks.Callback):\n"
        "    def on_epoch_end(self, epoch, logs):\n"
        "        if epoch == 0: print('stop me', flush=True)\n"
        "model.fit(x, y, epochs=10**6, verbose=0, callbacks=[Ask()], checkpoint_dir='saved')"
    )
    assert "KeyboardInterrupt" in interrupted and "Saved saved/fit-" in interrupted
    assert "Evaluated" in notebook("model.evaluate(x, y)")
    plan = notebook("df.function(lambda x: model(x)).plan(x.astype('f'))")
    assert "text/html" in plan and "Predicted step" in plan
