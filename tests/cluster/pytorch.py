"""A PyTorch script for the tests' driver. The oracle is the same script with no decorator."""

import copy

import torch
from torch import nn

import dataflow as df
from tests.dataflow.torch.function.scripts import batch, step_of


class Script:
    """It takes three steps at once, and two more when it is told to finish."""

    def __init__(self, strategy, devices):
        torch.manual_seed(0)
        layers = nn.Linear(4, 200), nn.Tanh(), nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 3)
        self._models = [model := nn.Sequential(*layers), copy.deepcopy(model)]
        ours, self._eager = (
            step_of(x, torch.optim.SGD(x.parameters(), 0.1, momentum=0.9)) for x in self._models
        )
        self._step = df.torch.function(ours, devices=devices, strategy=strategy, deterministic=True)
        self._train(3)

    def finish(self):
        self._train(2)
        torch.testing.assert_close(*(x.state_dict() for x in self._models))
        self._step.session.close()

    def _train(self, count):
        for _ in range(count):
            rows = batch(12)
            torch.testing.assert_close(self._step(*rows), self._eager(*rows))
