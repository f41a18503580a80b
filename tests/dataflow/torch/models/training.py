"""Trains a model with and without `df.torch.function`, and compares the two."""

import copy

import torch

import dataflow as df
from placement.fusion.kernel import CONTRACTIONS

# Rows and lengths. The rows never divide evenly between two devices twice running.
SIZES = [(6, 9), (7, 11), (4, 7), (9, 9), (6, 12)]


class Training:
    def __init__(self, model, decorate=lambda step: step):
        self.model = model.train()
        # A smaller `eps` would scale up the rounding noise of a gradient that should be zero.
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)

        def step(batch):
            result = model(**batch)
            loss = getattr(result, "loss", result)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        self.step = decorate(step)

    def losses(self, batches):
        found = []
        for batch in batches:
            found.append(self.step(batch))
            self.scheduler.step()
        return torch.stack(found)


def check_training(family, sizes=SIZES, **options):
    """Gives the decorated step, and its last batch."""
    torch.manual_seed(0)
    model, batches = family.model(), [family.batch(*each) for each in sizes]
    first = copy.deepcopy(model.state_dict())
    plain, ours = Training(copy.deepcopy(model)), Training(model, df.torch.function(**options))
    tolerance = {"rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close(ours.losses(batches), plain.losses(batches), **tolerance)
    last = plain.model.state_dict()
    torch.testing.assert_close(model.state_dict(), last, **tolerance)
    moved = (last[name] - x for name, x in first.items() if x.is_floating_point())
    assert max(x.abs().max() for x in moved) > 5e-3, "The tolerance would hide an untrained model."
    return ours.step, batches[-1]


def shares_of_work(plan):
    """Each device's share of the arithmetic in the step's products and convolutions, as it would
    be on one device. Work that both repeat counts for both."""

    def work(nodes):
        heavy = (x for x in nodes if isinstance(x.primitive, CONTRACTIONS))
        return sum(x.primitive.flops(x.type, *x.operand_types) for x in heavy)

    whole, placed = work(plan._decisions.computation.nodes), plan._decisions.placed.nodes
    return [work(x for x in placed if x.device == device) / whole for device in (0, 1)]
