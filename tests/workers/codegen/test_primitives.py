import numpy as np
import pytest

from dataflow.primitives.movement import Concat, Slice, Transpose, spans_along
from tests.workers.codegen import cases
from tests.workers.codegen.harness import SCHEDULES, backend, case, check, given, node
from workers.codegen.generate import generate


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("family", cases.FAMILIES, ids=lambda family: family.__name__)
def test_kernels_agree_with_numpy(family, schedule):
    check(backend(schedule), family())


def test_halves_of_transposed_rows_swap_with_no_division():
    x = node(Transpose((1, 0, 2)), given(np.arange(5 * 3 * 64, dtype="f").reshape(5, 3, 64)))
    halves = (node(Slice(spans_along(3, 2, at, at + 32)), x) for at in (32, 0))
    swapped = case(node(Concat(2), *halves))
    check(backend("cpu"), [swapped])
    (stage,) = generate(swapped.kernel, backend("cpu").target)
    assert not any("/" in line for line in stage.body.splitlines() if "in0" in line)
