"""What the common operators become: few ops, few kernels, and no traffic between replicas."""

import pytest
import torch

import dataflow as df
from dataflow.primitives.boundary import Check, Feed, Fetch
from dataflow.primitives.sources import Constant
from placement.schedule.program import Launch
from tests.dataflow.torch.converting import converted, with_gradients
from tests.placement.made_up import between_devices, schedule_of


def kinds(function, *arguments):
    nodes = converted(function, *arguments, symbolic=True).nodes(*arguments)
    return [x.primitive.kind for x in nodes if not isinstance(x.primitive, Feed | Fetch | Constant)]


def test_a_linear_layer_is_a_product_and_a_sum():
    x, w, b = torch.ones(3, 4), torch.ones(5, 4), torch.ones(5)
    assert kinds(torch.nn.functional.linear, x, w, b) == ["matmul", "add"]


def test_views_that_change_nothing_and_python_numbers_cost_nothing():
    def function(x):
        return (x[:, :].expand(-1, -1).view(x.shape).clone().float().T.T * 2.5).pow(2) > 0

    assert kinds(function, torch.ones(3, 4)) == ["multiply", "multiply", "less"]


def test_a_range_needs_no_check():
    x = torch.ones(3, 4)
    nodes = converted(lambda x: x[torch.arange(x.shape[0])], x, symbolic=True).nodes(x)
    assert not any(isinstance(node.primitive, Check) for node in nodes)


def test_an_update_is_one_kernel_for_each_weight_and_its_rate_is_cast_once():
    def function(rate, *given):
        weights, grads, squares = (list(given[at::3]) for at in range(3))
        squares = torch._foreach_addcmul(torch._foreach_mul(squares, 0.99), grads, grads, 0.01)
        roots = torch._foreach_add(torch._foreach_sqrt(squares), 1e-8)
        return torch._foreach_addcdiv(weights, [x * rate for x in grads], roots, -1), squares

    tensors = [torch.ones(size) for size in (100, 200, 300) for _ in range(3)]
    arguments = torch.tensor(0.1, dtype=torch.float64), *tensors
    ours = converted(function, *arguments)
    wide = [x for x in ours.nodes(*arguments) if any(y.type.dtype is df.float64 for y in x.inputs)]
    assert [(x.primitive.kind, x.type.shape) for x in wide] == [("cast", ())]
    (program, *_) = schedule_of(ours.outputs, ours.feeds(*arguments)).programs
    launches = [step for step in program.steps if isinstance(step, Launch)]
    assert sum(x.kernel.body[-1].type.size > 1 for x in launches) <= 3


def rows(x):
    return torch.arange(x.shape[0])


BY_ROWS = {
    "heads": lambda x, i: (q := x.unflatten(-1, (2, 3)).transpose(1, 2)) @ q.mT,
    "slices": lambda x, i: torch.cat([x[:, 1:], x[:, 0, None]], 1).roll(1, 2).repeat(1, 2, 1),
    "write": lambda x, i: x.slice_scatter(x[:, :2], 1, 1, 3).select_scatter(x[:, 0], 1, -1),
    "gather": lambda x, i: x.gather(1, i[..., None].expand(-1, -1, 6)),
    "last token": lambda x, i: x[rows(x), i[:, 0]],
    "maximum": lambda x, i: x.max(1).values,
    "top": lambda x, i: x.topk(2).values,
    "one hot": lambda x, i: x[..., 0].scatter(1, i, 1.0) + x[..., 1].scatter_add(1, i, x[..., 2]),
    "masks": lambda x, i: x.masked_fill(i[..., None] > 0, 0).tril().cumsum(1).var(1),
    "dropout": lambda x, i: torch.native_dropout(x, 0.5, True)[0],
    "windows": lambda x, i: x.unfold(1, 2, 1).sum(-1).diagonal(0, 1, 2),
}


@pytest.mark.parametrize("name", BY_ROWS)
def test_each_replica_works_on_its_own_rows(name):
    arguments = torch.ones(14, 9, 6), torch.zeros(14, 9, dtype=torch.int64)
    ours = converted(with_gradients(BY_ROWS[name]), *arguments, symbolic=True)
    schedule = schedule_of(ours.outputs, ours.feeds(*arguments), replicated=True)
    assert [(edge.op, edge.type) for edge in between_devices(schedule)] == []
    assert all(any(isinstance(x, Launch) for x in program.steps) for program in schedule.programs)
