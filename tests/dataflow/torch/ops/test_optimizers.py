"""The operators on lists of tensors, and the fused optimisers."""

import pytest
import torch

from tests.dataflow.torch.converting import check

aten = torch.ops.aten


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return [torch.rand(shape) + 0.1 for _ in range(5) for shape in ((3, 4), (5,))]


def test_each_form_of_foreach(tensors):
    def function(*given):
        a, b, c, scalar = list(given[:2]), list(given[2:4]), list(given[4:6]), given[6][0, 0]
        return [
            *(torch._foreach_add(a, x) for x in (b, 2, [1, 2.5])),
            torch._foreach_sub(a, b, alpha=0.5),
            torch._foreach_mul(a, scalar),
            *(torch._foreach_addcdiv(a, b, c, x) for x in (0.5, [1, 2])),
            *(torch._foreach_lerp(a, b, x) for x in (c, 0.1, [0.2, 0.9])),
            torch._foreach_pow(0.9, a),
            *(torch._foreach_norm(a, order) for order in (1, 2, torch.inf)),
            *(f(a) for f in (torch._foreach_max, torch._foreach_sqrt, torch._foreach_frac)),
            aten._foreach_copy(a, [x.double() for x in b]),
            aten._foreach_zero(a),
        ]

    check(function, *tensors)


ADAM = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-3}
SGD = {"lr": 0.1, "weight_decay": 0.1, "momentum": 0.9, "dampening": 0.2}
STEPS = [torch.tensor(1.0), torch.tensor(7.0)]
FUSED = {
    "adam": lambda x, **k: aten._fused_adam(*x[:4], [], STEPS, **ADAM, amsgrad=False, **k),
    "adamw": lambda x, **k: aten._fused_adamw(*x, STEPS, **ADAM, amsgrad=True, **k),
    "sgd": lambda x, **k: aten._fused_sgd(*x[:3], **SGD, nesterov=True, is_first_step=False, **k),
    "first sgd": lambda x, **k: aten._fused_sgd(
        *x[:3], **SGD, nesterov=False, is_first_step=True, **k
    ),
    "adagrad": lambda x, **k: aten._fused_adagrad(
        *x[:3], STEPS, lr=0.1, lr_decay=0.1, weight_decay=0.1, eps=1e-3, **k
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_optimiser(name, tensors):
    def function(*given):
        lists = [list(given[at : at + 2]) for at in range(0, 10, 2)]
        scaled = {"grad_scale": torch.tensor(4.0), "maximize": True}
        return [
            FUSED[name](lists, maximize=False),
            *(FUSED[name](lists, **scaled, found_inf=torch.tensor(x)) for x in (0.0, 1.0)),
        ]

    check(function, *tensors)
