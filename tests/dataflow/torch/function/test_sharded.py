"""Twenty steps under ShardedStrategy, against PyTorch alone."""

import pytest
import torch
import transformers
from torch import nn

import dataflow as df
from tests.dataflow.torch.function.scripts import NUMPY, agrees

Sharded = df.distribute.ShardedStrategy
pytestmark = pytest.mark.filterwarnings("ignore:The step would not fit")


def llama():
    """Its embedding is tied, and its heads share keys."""
    sizes = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 1, "vocab_size": 53}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    return model, lambda x: model(x, labels=x).loss, lambda rows: torch.randint(53, (rows, 6))


def convolutional():
    model = nn.Sequential(
        *(nn.Conv2d(2, 7, 3, bias=False), nn.BatchNorm2d(7), nn.Tanh(), nn.Conv2d(7, 5, 3)),
        *(nn.Flatten(), nn.Linear(20, 3)),
    )
    return model, lambda x: model(x).square().mean(), lambda rows: torch.randn(rows, 2, 6, 6)


def stack(*widths):
    model = nn.Sequential(*(x for pair in widths for x in (nn.Linear(*pair), nn.Tanh())))
    return model, lambda x: model(x).square().mean(), lambda rows: torch.randn(rows, widths[0][0])


def training(build, steps=20):
    def script(decorator):
        model, loss_of, batch = build()
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-4)

        @decorator
        def step(x):
            loss = loss_of(x)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        yield [step(batch(7)) for _ in range(steps)]
        yield model.state_dict(), optimizer.state_dict()

    return script


def limited(*limits):
    return [df.LogicalDevice("CPU", driver="numpy", memory_limit=int(x)) for x in limits]


@pytest.mark.parametrize(
    ("build", "count", "lanes"),
    [(llama, 4, 2), (convolutional, 3, 1), (convolutional, 2, 2)],
)
def test_twenty_steps(build, count, lanes):
    agrees(training(build), devices=[NUMPY] * count, strategy=Sharded(tensor_parallel=lanes))


@pytest.mark.long
@pytest.mark.parametrize("lanes", [1, 2])
def test_twenty_steps_on_opencl(lanes):
    agrees(training(llama), devices=2, strategy=Sharded(tensor_parallel=lanes))


def test_a_layer_larger_than_any_device_needs_no_hints():
    script = training(lambda: stack((256, 1000)), steps=2)
    agrees(script, devices=limited(*[4 * 256 * 1000 * 4 * 90 / 130] * 2))


def test_state_of_four_fifths_of_all_memory_trains_on_limits_of_three_to_one():
    total = 4 * 12 * 129 * 128 * 4 / 0.8
    script = training(lambda: stack(*[(128, 128)] * 12), steps=2)
    agrees(script, devices=limited(total * 3 / 4, total / 4), strategy=Sharded())


class Attending(nn.Module):
    """To a matrix that is fed beside the batch."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(4, 500)

    def forward(self, x, memory):
        return (self.query(x) @ memory.T / 30).softmax(-1) @ memory


def image_network():
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.MaxPool2d(2)
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("build", "shapes", "count"),
    [
        (Attending, [(3, 4), (601, 500)], 2),
        (lambda: stack((3, 75), (75, 3))[0], [(1, 4001, 3)], 3),
        (image_network, [(1, 1, 301, 125)], 6),
    ],
    ids=["fed matrix", "long sequence", "large image"],
)
def test_a_tensor_larger_than_any_device_needs_no_hints(build, shapes, count):
    def script(decorator):
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @decorator
        def step(*inputs):
            loss = model(*inputs).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        yield [step(*map(torch.randn, shapes)) for _ in range(2)]
        yield model.state_dict()

    agrees(script, devices=limited(*[0.9 * 601 * 500 * 4] * count))
