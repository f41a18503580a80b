"""PyTorch's attention, and its own backward pass, become the fused ops."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.dataflow.passes.test_attention import B, D, H, S, T, calls, steps, stores_scores
from tests.dataflow.torch.converting import check, converted, with_gradients
from tests.dataflow.torch.nn.checking import whole

SEEN = torch.rand(B, 1, T, S, generator=torch.Generator().manual_seed(0)) < 0.7
SEEN[1, :, 2] = False


def eager(q, k, v):
    """As `transformers` writes it."""
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(B, H, S, D) for x in (k, v))
    bias = torch.zeros(SEEN.shape, dtype=q.dtype).masked_fill(~SEEN, -1e9)
    return F.softmax(q @ k.transpose(2, 3) * 0.4 + bias, -1) @ v


def triangular(q, k, v):
    scores = q[:, ::2] @ k.mT / math.sqrt(D)
    return scores.masked_fill(torch.ones(T, S).tril() == 0, -math.inf).softmax(-1) @ v


def by_einsum(q, k, v):
    scores = torch.einsum("bhtd,bhsd->bhts", q[:, :2], k)
    return torch.einsum("bhts,bhsd->bthd", scores.softmax(-1), v)


def sdpa(**options):
    return lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True, **options)


def operands():
    torch.manual_seed(0)
    return [torch.randn(B, *x, D, dtype=torch.float64) for x in ((H, T), (2, S), (2, S))]


@pytest.mark.parametrize(
    "function, expected",
    [
        (eager, "scale bias"),
        (triangular, "scale order"),
        (by_einsum, ""),
        (sdpa(is_causal=True), "scale order"),
        (sdpa(attn_mask=SEEN), "scale mask"),
        (sdpa(attn_mask=SEEN.double().log()), "scale bias"),
    ],
)
def test_it_is_fused_and_agrees(function, expected):
    check(whole(with_gradients(function)), *operands())
    nodes = converted(whole(with_gradients(function)), *operands()).nodes(*operands())
    assert (len(calls(nodes)), steps(nodes), stores_scores(nodes)) == (2, expected, False)


@pytest.mark.parametrize(
    "function",
    [sdpa(dropout_p=0.3), lambda q, k, v: F.dropout((q[:, :2] @ k.mT).softmax(-1), 0.3) @ v],
)
def test_dropout_draws_the_same_either_way(monkeypatch, function):
    ours = converted(whole(with_gradients(function)), *operands())
    assert [call.drops for call in calls(ours.nodes(*operands()))] == [True, True]
    found = ours(*operands())
    monkeypatch.setenv("DATAFLOW_DISABLE", "attention")
    torch.testing.assert_close(found, ours(*operands()))
