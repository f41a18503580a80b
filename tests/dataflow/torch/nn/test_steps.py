"""Layers whose tracing has a part to play, through `df.torch.function`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
)
from torch.utils.checkpoint import checkpoint

import dataflow as df
from tests.dataflow.torch.nn.checking import drawn

NUMPY = df.LogicalDevice("CPU", driver="numpy")
TWO = {"devices": [NUMPY] * 2, "strategy": df.distribute.MirroredStrategy()}


def check_step(module, forward, *batches):
    """`forward(module, *batch)` gives tensors, which are compared with the module's gradients."""

    def step(module, *batch):
        results = forward(module, *batch)
        loss = sum(x.sin().sum() for x in results)
        return [x.detach() for x in results], torch.autograd.grad(loss, list(module.parameters()))

    plain, ours = copy.deepcopy(module), df.torch.function(step, **TWO)
    for batch in batches:
        torch.testing.assert_close(ours(module, *batch), step(plain, *batch), rtol=1e-4, atol=1e-5)
    return ours


def padded(time, lengths):
    x, lengths = *drawn((len(lengths), time, 3)), torch.tensor(lengths)
    return x.masked_fill(torch.arange(time)[:, None] >= lengths[:, None, None], torch.nan), lengths


def test_packed_sequences_of_any_lengths_share_a_trace():
    def forward(layer, x, lengths):
        outputs, states = layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return *pad_packed_sequence(outputs, True, padding_value=-1), *states

    layer = nn.LSTM(3, 4, num_layers=2, bidirectional=True)
    step = check_step(layer, forward, padded(6, [2, 6, 1, 4]), padded(9, [7, 3, 3, 5]))
    assert step._steps.count == 1


def test_a_packed_sequence_s_own_tensors_are_pytorch_s():
    def forward(layer, x, lengths):
        packed = pack_padded_sequence(x.transpose(0, 1), lengths)
        outputs, _ = layer(PackedSequence(packed.data * 2, packed.batch_sizes), torch.ones(1, 3, 4))
        first = outputs.data.clone()
        outputs.data.mul_(3)
        return first, outputs.batch_sizes, pad_packed_sequence(outputs, total_length=8)[0]

    check_step(nn.GRU(3, 4), forward, padded(6, [5, 2, 2]))


def test_a_hook_on_a_packed_tensor_is_called():
    def forward(layer, x, lengths):
        outputs, _ = layer(pack_padded_sequence(x, lengths, True))
        outputs.data.register_hook(lambda grad: -grad)
        return pad_packed_sequence(outputs)[:1]

    check_step(nn.RNN(3, 4), forward, padded(4, [4, 2]))


def test_a_batch_may_come_packed():
    def forward(layer, packed):
        outputs, state = layer(packed)
        return pad_packed_sequence(outputs)[0], state

    batch = pack_sequence(drawn((2, 3), (5, 3), (4, 3)), enforce_sorted=False)
    check_step(nn.RNN(3, 4), forward, [batch])


@pytest.mark.parametrize("lengths", [[2, 3], [3, 0], [5, 1]])
def test_bad_lengths_are_an_error(lengths):
    layer = nn.RNN(3, 4)
    step = df.torch.function(lambda *x: layer(pack_padded_sequence(*x, True))[1], **TWO)
    with pytest.raises(df.errors.InvalidArgumentError, match="positive, within the padded"):
        step(torch.ones(2, 4, 3), torch.tensor(lengths))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_encoder_gives_what_its_fast_path_does(mode):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8)).eval()
    nn.init.normal_(encoder.norm.bias)
    plain, ours = copy.deepcopy(encoder), df.torch.function(encoder, **TWO)
    (x,), at_the_end = drawn((3, 5, 8)), torch.arange(5) >= torch.tensor([[3], [5], [2]])
    for padding in (at_the_end, at_the_end.flip(1)):
        with mode():
            found, wanted = (f(x, src_key_padding_mask=padding) for f in (ours, plain))
        torch.testing.assert_close(found, wanted)


def test_a_checkpoint_drops_the_same_weights_again_on_any_devices():
    def step(x, run):
        x = x.detach().requires_grad_()
        y = run(lambda x: F.scaled_dot_product_attention(x, x.cos(), x, dropout_p=0.5), x)
        return y.detach(), torch.autograd.grad(y.square().sum(), x)

    def results(run, **options):
        torch.manual_seed(1)
        return df.torch.function(step, **options)(*drawn((3, 2, 5, 4)), run)

    recomputed = results(lambda *x: checkpoint(*x, use_reentrant=False), **TWO)
    torch.testing.assert_close(recomputed, results(lambda f, x: f(x), devices=[NUMPY]))


def test_a_distribution_checks_its_arguments(monkeypatch):
    # Any earlier use of `torch.compile` has turned that off.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    gain = torch.full((3,), 2.0)
    entropy = df.torch.function(lambda x: torch.distributions.Normal(0, x * gain).entropy(), **TWO)
    torch.testing.assert_close(entropy(torch.ones(3)), entropy.__wrapped__(torch.ones(3)))
    with pytest.raises(ValueError, match="Expected parameter scale"):
        entropy(-torch.ones(3))


def test_sparse_gradients_are_refused_with_the_line():
    for table in (nn.Embedding(5, 3, sparse=True), nn.EmbeddingBag(5, 3, sparse=True)):
        step = df.torch.function(lambda x, table=table: table(x).sum().backward(), **TWO)
        with pytest.raises(df.errors.UnimplementedError, match=r"test_steps.py:\d+.*sparse=False"):
            step(torch.tensor([[1, 2], [0, 1]]))
