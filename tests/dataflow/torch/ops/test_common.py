"""The operators that models use most: values and gradients, with sizes that vary."""

import pytest
import torch

from tests.dataflow.torch.converting import check


def rows(x):
    return torch.arange(x.shape[0])


def picks(x, *sizes):
    return (x.detach().abs() * 100).long()[..., : sizes[0]] % x.shape[-1]


CASES = {
    "linear": lambda x, w: torch.nn.functional.linear(x, w, w[:, 0]).relu().mean(),
    "heads": lambda x, w: (q := x.unflatten(-1, (2, 3)).transpose(1, 2)) @ q.mT / 3**0.5,
    "rotary": lambda x, w: torch.cat([-x[..., 3:], x[..., :3]], -1) * w[0].cos(),
    "norm": lambda x, w: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() + x.var(1)[:, None],
    "shift": lambda x, w: torch.nn.functional.pad(x, (0, 0, -1, 2), value=-1.0)[:, 1:].flatten(1),
    "last token": lambda x, w: x[rows(x), (rows(x) % 2) - 1] + x[:, 0] + x[:, -1],
    "gather": lambda x, w: x.gather(2, picks(x, 2)).sum(1) + x.max(-1).values.sum(),
    "top": lambda x, w: torch.zeros_like(x).scatter(2, *reversed(x.topk(2))),
    "mask": lambda x, w: x.masked_fill(torch.ones(x.shape[1], 6).tril() == 0, -1e9).logsumexp(1),
    "split": lambda x, w: torch.stack(x.chunk(3, -1)).repeat(1, 2, 1, 1).roll(1, 2),
    "sizes": lambda x, w: x.sum(0) / x.shape[0] * x.shape[1] ** -0.5,
    "clip": lambda x, w: x / torch.stack(torch._foreach_norm([x, w])).norm().clamp(min=1),
}


@pytest.mark.parametrize("name", CASES)
def test_one_trace_gives_pytorchs_values_and_gradients_at_any_size(name):
    torch.manual_seed(0)
    w = torch.randn(7, 6)
    x, other = torch.randn(4, 5, 6), torch.randn(9, 8, 6)
    check(CASES[name], x, w, also=[(other, w)], gradients=True, atol=1e-4, rtol=1e-4)
