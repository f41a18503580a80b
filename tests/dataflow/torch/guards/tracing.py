"""The least tracer that guards can serve, so that their tests need no device."""

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from dataflow.torch.guards import PythonState


class Traced:
    """Traces for a result that is a plain Python value, and repeats it while the guards hold."""

    def __init__(self, function):
        self.python, self.traces, self.count = PythonState(function), [], 0

    def __call__(self, *args):
        trace = next((x for x in self.traces if x[0].holds()), None)
        if trace is None:
            self.python.missed([record for record, _ in self.traces])
            self.count += 1
            inputs = [None] * len(self.python.inputs())
            with (
                FakeTensorMode(allow_non_fake_inputs=True),
                self.python.watch(inputs, lambda x: isinstance(x, FakeTensor), args) as watch,
            ):
                result = watch.call(*args)
            assert not any(isinstance(x, torch.Tensor) for x in watch.outputs)
            self.traces.append(trace := (watch.record(), result))
        trace[0].replay([])
        return trace[1]
