"""The tracer's shortcuts give the shapes that PyTorch's own rules do."""

import pytest
import torch

from dataflow.torch import internals
from dataflow.torch.capture.recorder import Recorder
from dataflow.torch.capture.traced import Memory, Value, key_of

aten = torch.ops.aten
SHAPES = [(3, 4, 5, 6), (2, 4, 1, 1), (3, 1, 5, 5), (1, 4, 2), (5, 4), (0, 4, 2), (7, 2, 3, 3)]


def results(shapes, is_symbolic):
    """The layouts of several operators' results, and how many of PyTorch's rules were run."""
    recorder, found = Recorder(), []

    def tensor(shape, dtype=torch.float32, strides=None):
        return Value(recorder.shapes.empty(dtype, shape, strides), Memory())

    for batch, *rest in shapes:
        shape = [recorder.numbers.size(batch) if is_symbolic else batch, *rest]
        x, mask, whole = (tensor(shape, x) for x in (torch.float32, torch.bool, torch.int32))
        flipped = tensor(shape, strides=torch.empty([batch, *rest][::-1]).stride()[::-1])
        vectors, scalar = [tensor(rest[:1])] * 4, tensor([], torch.float64)
        calls = [
            (aten.relu.default, x),
            (aten.relu.default, flipped),
            (aten.where.self, mask, x, scalar),
            (aten.gt.Scalar, x, 0),
            (aten.mul.Tensor, whole, 2),
            (aten.mul.Tensor, whole, 2.0),
            (aten.mul.Tensor, whole, scalar),
            (aten.add.Tensor, whole, x),
            (aten.add.Tensor, tensor(rest[-1:]), x),
        ]
        for image in (x, flipped) if batch else ():
            forward = image, *vectors, True, 0.1, 1e-5
            backward = image, image, vectors[0], *vectors, True, 1e-5, [True] * 3
            calls.append((aten._native_batch_norm_legit_functional.default, *forward))
            calls.append((aten.native_batch_norm_backward.default, *backward))
        for operator, *args in calls:
            metas = recorder.shapes.of(operator, args, {})
            for meta in metas if isinstance(metas, tuple) else [metas]:
                # The stride of an axis of length one means nothing.
                strides = [y for x, y in zip(meta.shape, meta.strides, strict=True) if x != 1]
                found.append((meta.dtype, *map(key_of, (*meta.shape, *strides))))
    return found, len(recorder.shapes._results)


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_shortcuts_agree_with_pytorchs_rules_and_spare_them(monkeypatch, is_symbolic):
    with internals.enable_python_dispatcher():
        quick, few = results(SHAPES, is_symbolic)
        monkeypatch.setenv("DATAFLOW_DISABLE", "trace_memos")
        slow, many = results(SHAPES, is_symbolic)
    assert quick == slow
    assert few <= many - 4 * (len(SHAPES) - 1)
