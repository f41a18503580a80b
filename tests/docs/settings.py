"""What each page's snippets take for granted, and what must be true once they have run.

A function here is named after its page. It yields the names that the snippets need, and is then
sent their namespace.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

import dataflow as df
from tests.dataflow.onnx.small import model_of


def _normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def _classifier():
    x = df.placeholder(df.float32, [None, 4])
    y = df.placeholder(df.int64, [None])
    logits = x @ df.Variable(_normal(4, 3), name="w")

    def loss_of(logits):
        return df.losses.sparse_softmax_cross_entropy(y, logits)

    loss = loss_of(logits)
    global_step = df.train.get_or_create_global_step()
    step = df.train.AdamOptimizer().minimize(loss, global_step)
    images, labels = _normal(40, 4), np.arange(40) % 3
    feeds = {x: images, y: labels}
    return locals()


def _torch_classifier():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    x, y = torch.from_numpy(_normal(40, 4)), torch.arange(40) % 3

    def step(x, y):
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return locals()


def _run(fetches, feeds=None):
    with df.Session() as session:
        return session.run(fetches, feeds)


def readme_page():
    after = yield {}
    assert after["loss"] < 0.1


def graphs_page():
    after = yield {}
    assert after["value"] < 0.1


def checkpoints_page():
    yield _classifier() | _torch_classifier()
    assert Path("latest.safetensors").exists()
    assert df.train.latest_checkpoint("checkpoints").endswith("model-0")


def contributing_page():
    after = yield {}
    np.testing.assert_allclose(_run(after["mish"](df.constant(1.0))), 0.865098, rtol=1e-5)


def cluster_page():
    given = _torch_classifier()
    after = yield {**given, "train_step": df.torch.function(given["step"])}
    assert after["loss"] > 0


def control_flow_page():
    after = yield {
        "w": df.constant(_normal(7, 4)),
        "rows": df.constant(_normal(5, 2, 3)),
        "first_state": df.zeros([2, 4]),
        "training": df.placeholder_with_default(True, []),
        "entry": df.ones([64]),
    }
    assert _run(after["logits"]).shape == (2, 4)
    np.testing.assert_array_equal(_run(after["filled"]), np.ones((1, 64)))


def custom_kernels_page():
    after = yield {"x": df.constant(_normal(3, 5))}
    with df.Session(devices=[df.LogicalDevice("CPU")]) as session:
        np.testing.assert_allclose(session.run(after["y"]), _normal(3, 5).sum(1), atol=1e-6)


def dashboard_page():
    after = yield _torch_classifier()
    after["train_step"].session.close()
    assert any(Path("runs/first/dataflow-log").glob("*.plan.json"))
    assert any('"loss"' in x.read_text() for x in Path("runs/first").glob("*/*.jsonl"))


def devices_page():
    after = yield _classifier()
    assert after["value"] > 0


def images_and_signals_page():
    Image.new("RGB", (30, 20)).save("photo.png")
    after = yield {
        "waves": df.constant(_normal(2, 800)),
        "labels": df.constant([1, 9]),
        "loss": df.constant(0.5),
    }
    image, features, loss = _run([after["load"]("photo.png"), after["features"], after["loss"]])
    assert (image.shape, features.shape, loss) == ((224, 224, 3), (2, 3, 64), 0.5)


def onnx_page():
    model = model_of(
        """net (float[N, 3, 8, 8] images) => (float[N, 1000] logits) {
            c = Conv(images, "layer4.weight")
            p = GlobalAveragePool(c)
            "/flatten/Flatten_output_0" = Flatten(p)
            logits = Gemm("/flatten/Flatten_output_0", "fc.weight", "fc.bias")
        }""",
        **{"layer4.weight": (4, 3, 3, 3), "fc.weight": (4, 1000), "fc.bias": (1000,)},
    )
    onnx.save(model, "resnet18.onnx")
    decoder = """m (int64[B, N] input_ids, int64[B, T] attention_mask, int64[B, N] position_ids,
            float[B, P, 1] past) => (float[B, N, 1] logits, float[B, T, 1] present) {
        logits = Gather(table, input_ids)
        present = Concat <axis = 1> (past, logits) }"""
    onnx.save(model_of(decoder, table=(5000, 1)), "smollm2.onnx")
    after = yield {"images": _normal(4, 3, 8, 8), "labels": np.arange(4)}
    assert len(after["tokens"]) == 25
    (exported,) = set(Path().glob("*.onnx")) - {Path("resnet18.onnx"), Path("smollm2.onnx")}
    assert onnxruntime.InferenceSession(exported).get_outputs()[0].name == "logits"


def parameter_servers_page():
    after = yield _classifier()
    assert after["loss_value"] > 0


def placement_page():
    after = yield _torch_classifier()
    assert after["plan"].predicted_seconds > 0


def strategies_page():
    yield _torch_classifier()


def training_page():
    model = _classifier()
    batches = [(_normal(8, 4), _normal(8, 1))] * 2
    after = yield {"images": model["images"], "labels": model["labels"], "batches": batches}
    np.testing.assert_allclose(after["probabilities"].sum(1), np.ones(5), rtol=1e-5)


def pytorch_frameworks_page():
    import torch
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 4, 5]])
    model.generation_config.eos_token_id = None
    expected = model.generate(prompt, max_new_tokens=20)
    found = yield {"torch": torch, "transformers": transformers, "model": model, "prompt": prompt}
    torch.compiler.reset()
    assert torch.equal(found["tokens"], expected)
