"""Random operators have PyTorch's distributions, and follow only the seed."""

import pytest
import torch
from scipy import stats

import dataflow as df
from dataflow.torch.convert import convert
from tests.dataflow.torch.converting import converted

COUNT = 20_000
aten = torch.ops.aten
WEIGHTS = torch.tensor([0, 1, 0, 3, 6, 0.0])
DRAWS = {
    "rand": torch.rand_like,
    "randn": lambda x: torch.randn(x.shape),
    "normal": lambda x: torch.normal(x, 2.0),
    "normal_": lambda x: x.clone().normal_(1, 3),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "exponential_": lambda x: x.clone().exponential_(2),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "log_normal_": lambda x: x.clone().log_normal_(1, 0.5),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "random_": lambda x: x.clone().random_(4),
    "random_ of bytes": lambda x: x.byte().random_(),
    "randint": lambda x: torch.randint(-3, 9, x.shape),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8),
    "dropout": lambda x: torch.native_dropout(x, 0.2, True)[0].round(decimals=3),
    "poisson": lambda x: torch.poisson(x * 10),
    "binomial": lambda x: torch.binomial(torch.full_like(x, 9), x),
    "gamma": torch._standard_gamma,
    "dirichlet": lambda x: torch._sample_dirichlet(x.view(-1, 4))[:, 0],
    "rrelu": lambda x: torch.rrelu(-x, training=True),
    "one class": lambda x: torch.multinomial(WEIGHTS.expand(COUNT, -1), 1),
    "with replacement": lambda x: torch.multinomial(WEIGHTS, COUNT, True),
    "without replacement": lambda x: torch.multinomial(WEIGHTS.expand(COUNT, -1), 2)[:, 1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_distribution(name):
    torch.manual_seed(0)
    x = torch.full([COUNT], 0.3)
    (ours,), theirs = converted(DRAWS[name], x)(x), DRAWS[name](x)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert stats.ks_2samp(ours.flatten(), theirs.flatten(), method="asymp").pvalue > 1e-3
    if len(theirs.unique()) < 8:
        assert ours.unique().tolist() == theirs.unique().tolist()


def test_a_permutation_holds_each_number_once():
    (order,) = converted(lambda: torch.randperm(100))()
    assert order.tolist() != sorted(order.tolist()) == list(range(100))


def test_draws_differ_by_seed_and_by_operator_unless_they_are_numbered_alike():
    ours = converted(lambda: (torch.rand(8), torch.rand(8)))
    first, second = ours(seed=1)
    assert torch.equal(first, ours(seed=1)[0])
    assert len(torch.cat([first, second, *ours(seed=2)]).unique()) == 32
    for node in ours.traced.nodes:
        node.meta["draw"] = 2**55 - 1
    ours.outputs = convert(ours.traced, [], ours.seed)
    assert torch.equal(*ours())


def test_any_devices_draw_the_same(local_session):
    x = torch.ones(7, 5)
    ours = converted(lambda x: torch.native_dropout(x, 0.5, True)[0], x, symbolic=True)
    mirrored = local_session(devices=2, strategy=df.distribute.MirroredStrategy())
    assert torch.equal(ours(x, session=mirrored)[0], ours(x)[0])


def test_the_gradient_of_a_gamma_draw():
    shapes, draws = torch.tensor([0.3, 1, 5, 50]), torch.tensor([0.01, 2, 4, 60])
    (ours,) = converted(aten._standard_gamma_grad, shapes, draws)(shapes, draws)
    torch.testing.assert_close(ours, aten._standard_gamma_grad(shapes, draws), rtol=2e-3, atol=0)


def test_the_gradient_of_a_dirichlet_draw():
    given = torch.tensor([[0.1, 0.6, 0.4], [0.5, 2, 30], [1.5, 5, 70]]).unbind()
    (ours,) = converted(aten._dirichlet_grad, *given)(*given)
    torch.testing.assert_close(ours, aten._dirichlet_grad(*given), rtol=5e-3, atol=0)
