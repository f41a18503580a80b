import pytest

from tests.workers.codegen import cases
from tests.workers.codegen.harness import SCHEDULES, backend, check


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("family", cases.FAMILIES, ids=lambda family: family.__name__)
def test_kernels_agree_with_numpy(family, schedule):
    check(backend(schedule), family())
