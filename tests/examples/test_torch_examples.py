import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from tests.dataflow.torch.models.families import DECODER, pretrained_kind

EXAMPLES = Path(__file__).parents[2] / "examples"
DISTILBERT, SMOLLM = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def output_of(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def tiny(folder, like, kind, **settings):
    """Saves a tiny model with the tokenizer of a real one."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(like)
    pretrained_kind(kind, **settings | {"vocab_size": len(tokenizer)}).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def losses(text):
    return list(map(float, re.findall(r"loss (\S+)", text)))


def test_the_convolutional_network_reads_digits(output_of, tmp_path):
    text = output_of("torch_cnn.py", "--epochs", 2, "--output", tmp_path / "weights.pt")
    assert float(re.search(r"Test accuracy: (\S+)%", text)[1]) >= 95
    assert torch.load(tmp_path / "weights.pt")["0.1.num_batches_tracked"] == 2 * 63


@pytest.mark.long
def test_the_convolutional_network_learns_the_user_s_colour_pictures(output_of, tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=200)
    images = rng.integers(200, size=(200, 12, 20, 3)) + 55 * np.eye(3)[labels, None, None]
    np.savez(tmp_path / "data.npz", images=images.astype(np.uint8), labels=labels)
    text = output_of("torch_cnn.py", "--data", tmp_path / "data.npz", "--epochs", 12)
    assert "Test accuracy: 100.0%" in text


def test_a_tiny_distilbert_learns_the_user_s_file_and_loads_again(output_of, tmp_path):
    sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2, "initializer_range": 0.3}
    model = tiny(tmp_path / "tiny", DISTILBERT, "DistilBertModel", **sizes)
    rows = [f'"{word},{" well" * n}",{word.upper()}' for word in ("yes", "no") for n in range(6)]
    (tmp_path / "data.csv").write_text("\n".join(["text,label", *rows]))
    options = "--model", model, "--data", tmp_path / "data.csv", "--output", tmp_path / "tuned"
    text = output_of("torch_distilbert.py", *options, "--rate", 0.02, "--epochs", 12, "no,", "yes,")
    assert losses(text)[-1] < 0.1
    assert text.endswith("NO: no,\nYES: yes,\n")


@pytest.mark.long
def test_distilbert_sorts_sentences_that_it_has_not_seen(output_of, tmp_path):
    text = output_of("torch_distilbert.py", "--output", tmp_path)
    assert [line.split(":")[0] for line in text.splitlines()[-3:]] == [
        "cooking",
        "sport",
        "weather",
    ]


def test_lora_on_a_tiny_llama_saves_the_adapters_that_it_generates_with(output_of, tmp_path):
    settings = DECODER | {"num_hidden_layers": 1, "initializer_range": 0.5}
    model = tiny(tmp_path / "tiny", SMOLLM, "LlamaForCausalLM", **settings)
    rows = [{"question": "Up?", "answer": "Down"}, {"question": "Left or not?", "answer": "Right"}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = "--model", model, "--data", tmp_path / "data.jsonl", "--output", tmp_path / "tuned"
    text = output_of("torch_lora.py", *options, "--rate", 0.02, "--epochs", 8, "Up?")
    assert losses(text)[-1] < 0.7 * losses(text)[0]
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "tuned")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    asked = tokenizer("Question: Up?\nAnswer:", return_tensors="pt")
    answer = tuned.generate(**asked, max_new_tokens=24)[0, asked.input_ids.shape[1] :]
    assert text.endswith(f"Up?{tokenizer.decode(answer, skip_special_tokens=True)}\n")


@pytest.mark.long
def test_smollm_tells_the_facts_that_it_was_taught(output_of):
    *_, capital, exports = output_of("torch_lora.py").splitlines()
    assert "Port Ember" in capital and "blue salt and kites" in exports


@pytest.mark.long
def test_all_of_smollm_is_tuned_on_devices_that_could_not_hold_it(output_of):
    *_, capital, exports = output_of("torch_sharded.py").splitlines()
    assert "Port Ember" in capital and "blue salt and kites" in exports
