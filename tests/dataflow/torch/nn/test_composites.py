"""Attention and recurrent layers, which are caught above PyTorch's own forms for a CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from dataflow.nn.attention import Attention
from dataflow.torch.ops.composites import keep_whole
from tests.dataflow.torch.converting import converted, with_gradients
from tests.dataflow.torch.nn.checking import check_layer, drawn, whole

attend = F.scaled_dot_product_attention


def as_function(module):
    """A function of the module's parameters and then its inputs, and those parameters."""
    names, parameters = zip(*module.named_parameters(), strict=True)

    def call(*given):
        return functional_call(module, dict(zip(names, given, strict=False)), given[len(names) :])

    return call, [x.detach() for x in parameters]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"num_layers": 2, "batch_first": True}),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
        (nn.RNN, {}),
    ],
)
def test_recurrent_layers(kind, options):
    torch.manual_seed(0)
    layer, parameters = as_function(kind(3, 4, **options))
    check_layer(layer, *parameters, *drawn((5, 2, 3)))


def test_one_trace_of_a_recurrent_layer_serves_any_length():
    layer, parameters = as_function(nn.GRU(3, 4))
    first, *others = ([*parameters, *drawn((n, b, 3), (1, b, 4))] for n, b in [(5, 2), (41, 7)])
    check_layer(layer, *first, also=others)


@pytest.mark.parametrize("layer", [attend, nn.GRU(3, 3).requires_grad_(False)])
def test_gradients_of_gradients(layer):
    def slope(x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            y = attend(x, x, x.sin(), is_causal=True) if layer is attend else layer(x)[0]
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)

    check_layer(slope, *drawn((2, 4, 3)))


def attention_with_dropout(query, key):
    """With these values, the output is the weights that were kept."""
    return attend(query, key, torch.eye(50).expand(2, 3, 50, 50), dropout_p=0.25)


def test_attention_drops_weights_by_the_seed():
    query, key = drawn((2, 3, 40, 4), (2, 3, 50, 4))
    ours = converted(whole(with_gradients(attention_with_dropout)), query, key)
    kept, *grads = ours(query, key, seed=1)
    assert (kept == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert not torch.equal(kept == 0, ours(query, key, seed=2)[0] == 0)
    plain = with_gradients(lambda q, k: (q @ k.mT / 2).softmax(-1) * (kept != 0) / 0.75)
    (expected,), expected_grads = plain(query, key)
    torch.testing.assert_close([kept, *grads], [expected, *expected_grads])


def test_attention_with_dropout_is_one_high_level_op(monkeypatch):
    arguments = drawn((2, 3, 40, 4), (2, 3, 50, 4))
    ours = converted(whole(with_gradients(attention_with_dropout)), *arguments)
    monkeypatch.setattr("dataflow.passes.simplify.decompose", lambda computation: computation)
    monkeypatch.setenv("DATAFLOW_DISABLE", "simplify")
    assert sum(isinstance(x.primitive, Attention) for x in ours.nodes(*arguments)) == 1


@pytest.mark.parametrize("rate", [0, 0.5])
def test_attention_has_the_strides_that_views_rely_on(rate):
    def strides(x):
        heads = x.transpose(1, 2)
        return attend(heads, heads, heads, dropout_p=rate).stride()

    (x,) = drawn((2, 5, 3, 4))
    assert tuple(converted(whole(strides), x).outputs) == strides(x)


def test_attention_s_bad_arguments_get_pytorch_s_errors():
    with pytest.raises(RuntimeError, match="same dtype"):
        converted(whole(lambda x: attend(x, x, x.double())), *drawn((2, 3, 4)))


def test_a_transformer_s_masks_are_not_read_while_tracing():
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0, batch_first=True).requires_grad_(False)

    def translate(source, target, padding):
        causal = model.generate_square_subsequent_mask(3)
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return model(source, target, tgt_mask=causal, **masks)

    arguments = drawn((2, 5, 8), (2, 3, 8), torch.arange(5) >= torch.tensor([[3], [5]]))
    check_layer(translate, *arguments)
    model.eval()
    (found,) = converted(whole(translate), *arguments)(*arguments)
    torch.testing.assert_close(found, translate(*arguments))


def test_pytorch_is_left_as_it_was():
    operator = torch.ops.aten.lstm.input
    before = dict(operator.py_kernels), nn.modules.transformer._detect_is_causal_mask
    with pytest.raises(ZeroDivisionError), keep_whole(), keep_whole():
        assert operator.py_kernels != before[0]
        raise ZeroDivisionError
    assert (operator.py_kernels, nn.modules.transformer._detect_is_causal_mask) == before
    assert torch.backends.mha.get_fastpath_enabled()
