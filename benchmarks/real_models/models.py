"""The models, with random weights and no dropout, so that all systems give the same losses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers as tf

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Model:
    """`network` takes a batch by keywords, and gives something with a `loss`."""

    network: Callable[[], torch.nn.Module]
    batch: Callable[[], Batch]


def classifier(config: Any) -> Callable[[], torch.nn.Module]:
    return lambda: tf.AutoModelForImageClassification.from_config(config)


def language_model(config: Any) -> Callable[[], torch.nn.Module]:
    config.use_cache = False
    return lambda: tf.AutoModelForCausalLM.from_config(config)


def images(count: int, side: int) -> Callable[[], Batch]:
    return lambda: {
        "pixel_values": torch.randn(count, 3, side, side).to(memory_format=torch.channels_last),
        "labels": torch.randint(1000, (count,)),
    }


def texts(count: int, length: int, words: int) -> Callable[[], Batch]:
    return lambda: dict.fromkeys(["input_ids", "labels"], torch.randint(words, (count, length)))


def padded_texts(count: int, length: int, words: int) -> Callable[[], Batch]:
    lengths = torch.linspace(length, length // 2, count).long()
    return lambda: {
        "input_ids": torch.randint(1, words, (count, length)),
        "attention_mask": (torch.arange(length) < lengths[:, None]).long(),
        "labels": torch.randint(2, (count,)),
    }


class Recurrent(torch.nn.Module):
    def __init__(self, kind: type[torch.nn.RNNBase], layers: int, width: int, words: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(words, width)
        self.layers = kind(width, width, layers, batch_first=True)
        self.output = torch.nn.Linear(width, words)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> Any:
        logits = self.output(self.layers(self.embedding(input_ids))[0])
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return tf.modeling_outputs.CausalLMOutput(loss=loss)


def distilbert() -> torch.nn.Module:
    config = tf.DistilBertConfig(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
    return tf.DistilBertForSequenceClassification(config)


def t5() -> torch.nn.Module:
    config = tf.T5Config(num_layers=2, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False)
    return tf.T5ForConditionalGeneration(config)


_GPT2 = tf.GPT2Config(n_layer=4, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
_LLAMA = tf.LlamaConfig(
    vocab_size=4096,
    hidden_size=384,
    intermediate_size=1024,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
)
_MOBILENET = tf.MobileNetV2Config(num_labels=1000, classifier_dropout_prob=0.0)
_VIT = tf.ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768, num_labels=1000)

MAIN = {
    "distilbert": Model(distilbert, padded_texts(8, 128, 30522)),
    "gpt2": Model(language_model(_GPT2), texts(2, 256, 50257)),
    "llama": Model(language_model(_LLAMA), texts(2, 2048, 4096)),
    "resnet50": Model(classifier(tf.ResNetConfig(num_labels=1000)), images(8, 224)),
    "mobilenet": Model(classifier(_MOBILENET), images(16, 128)),
    "lstm": Model(lambda: Recurrent(torch.nn.LSTM, 2, 256, 2000), texts(32, 100, 2000)),
}
# They are timed only when asked for, as a check that the kernels suit more than the six above.
OTHERS = {
    "vit": Model(classifier(_VIT), images(10, 224)),
    "t5": Model(t5, texts(6, 75, 32128)),
    "convnext": Model(classifier(tf.ConvNextConfig(num_labels=1000)), images(6, 160)),
    "gru": Model(lambda: Recurrent(torch.nn.GRU, 1, 650, 5000), texts(20, 35, 5000)),
}
MODELS = MAIN | OTHERS
