"""Tiny models of well-known families, with no dropout, and batches of any size for them."""

from collections.abc import Callable
from dataclasses import dataclass

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn

WORDS, CLASSES = 50, 5


@dataclass(frozen=True)
class Family:
    """`model()` takes `batch(rows, length)` as keywords, and gives the loss or a holder of it."""

    model: Callable[[], nn.Module]
    batch: Callable[[int, int], dict]


def pretrained_kind(name, **settings):
    """A model of a class in `transformers`, with every kind of dropout off."""
    kind = getattr(transformers, name)
    config = kind.config_class(**settings)
    for part in (config, *(getattr(config, x, None) for x in config.sub_configs)):
        for key, value in list(vars(part).items()) if part else ():
            if "drop" in key and isinstance(value, float):
                setattr(part, key, 0.0)
    return kind(config)


def words(rows, length):
    return torch.randint(3, WORDS, (rows, length))


def padding_mask(rows, length):
    """The first row is full, and each other is padded at its end."""
    lengths = torch.randint(2, length, (rows, 1))
    lengths[0] = length
    return (torch.arange(length) < lengths).long()


def labelled_text(rows, length):
    inputs = {"input_ids": words(rows, length), "attention_mask": padding_mask(rows, length)}
    return inputs | {"labels": torch.randint(CLASSES, (rows,))}


def text(rows, length):
    inputs = labelled_text(rows, length)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def translations(rows, length):
    return text(rows, length) | {"labels": text(rows, length - 2)["labels"]}


def pictures(rows, length, side=None):
    side = side or 2 * length
    pixels = torch.randn(rows, 3, side, side)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (rows,))}


def speech(rows, length):
    return {"input_features": torch.randn(rows, 8, 20), "labels": text(rows, length)["labels"]}


def masks(rows, length):
    images = torch.randn(rows, 3, 2 * length, 12)
    return {"images": images, "labels": torch.randint(CLASSES, (rows, 2 * length, 12))}


class UNet(nn.Module):
    """One level goes up by a transposed convolution, and the other by interpolation."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self.block(*pair) for pair in [(3, 8), (8, 16), (16, 16)])
        self.up = nn.ModuleList([self.block(32, 16), self.block(16, 8)])
        self.enlarge, self.head = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(8, CLASSES, 1)

    @staticmethod
    def block(taken, made):
        convolution = nn.Conv2d(taken, made, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(made), nn.ReLU(inplace=True))

    def forward(self, images, labels):
        fine = self.down[0](images)
        middle = self.down[1](F.max_pool2d(fine, 2))
        coarse = self.down[2](F.max_pool2d(middle, 2))
        larger = F.interpolate(coarse, middle.shape[2:], mode="bilinear")
        middle = self.up[0](torch.cat([middle, larger], 1))
        fine = self.up[1](torch.cat([fine, self.enlarge(middle)], 1))
        return F.cross_entropy(self.head(fine), labels)


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 16, padding_idx=0)
        self.layers = kind(16, 16, batch_first=True, **options)
        self.head = nn.LazyLinear(WORDS)
        self(**text(2, 3))

    def forward(self, input_ids, attention_mask, labels):
        states, _ = self.layers(self.embedding(input_ids * attention_mask))
        return F.cross_entropy(self.head(states).flatten(0, 1), labels.flatten())


ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER |= {"intermediate_size": 48, "num_labels": CLASSES}
TEXT = ENCODER | {"vocab_size": WORDS, "max_position_embeddings": 32}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | TOKENS | {"num_key_value_heads": 2}
BOTH = TOKENS | {"vocab_size": WORDS, "d_model": 32, "decoder_start_token_id": 1}
BOTH |= {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}


def of(name, batch, settings=None, **more):
    return Family(lambda: pretrained_kind(name, **(settings or {}) | more), batch)


def mobilenet():
    """No setting makes it shallow, so it keeps only two blocks and gets a new head."""
    name = "MobileNetV2ForImageClassification"
    model = pretrained_kind(name, depth_multiplier=0.25, num_labels=CLASSES)
    body = model.mobilenet_v2
    body.layer = body.layer[:2]
    body.conv_1x1 = type(body.conv_1x1)(model.config, 8, 32, kernel_size=1)
    model.classifier = nn.Linear(32, CLASSES)
    return model


def lora():
    adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(pretrained_kind("LlamaForCausalLM", **DECODER), adapters)


FAMILIES = {
    "BERT": of("BertForSequenceClassification", labelled_text, TEXT),
    "GPT-2": of("GPT2LMHeadModel", text, TOKENS, vocab_size=WORDS, n_embd=32, n_layer=2, n_head=4),
    "Llama": of("LlamaForCausalLM", text, DECODER),
    "T5": of(
        "T5ForConditionalGeneration",
        translations,
        {
            "vocab_size": WORDS,
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 1,
            "num_heads": 4,
        },
        decoder_start_token_id=0,
    ),
    "ViT": of(
        "ViTForImageClassification",
        lambda *sizes: pictures(*sizes, side=16),
        ENCODER,
        image_size=16,
        patch_size=4,
    ),
    "ResNet": of(
        "ResNetForImageClassification",
        lambda rows, length: pictures(rows, 2 * length),
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": CLASSES},
    ),
    "MobileNet": Family(mobilenet, lambda rows, length: pictures(rows, 2 * length)),
    "ConvNeXt": of(
        "ConvNextForImageClassification",
        pictures,
        {"patch_size": 2, "num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
        num_labels=CLASSES,
        layer_scale_init_value=0.5,
    ),
    "Whisper": of(
        "WhisperForConditionalGeneration",
        speech,
        BOTH | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32},
        begin_suppress_tokens=None,
    ),
    "U-Net": Family(UNet, masks),
    "LSTM": Family(lambda: Tagger(num_layers=2), text),
    "LoRA": Family(lora, text),
}
