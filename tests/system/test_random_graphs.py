"""A small sample of the campaign: random models, devices and strategies against NumPy.

For a long one: python -m tests.system.campaign --minutes 30
"""

import os

import numpy as np
import pytest

from dataflow.ir.evaluator import evaluate_primitive
from dataflow.passes import algebra
from placement.schedule.build import build_schedule
from tests.system.campaign.cases import check
from tests.system.campaign.settings import Setting

SCALE = int(os.environ.get("DATAFLOW_TEST_SEEDS", 1))


@pytest.mark.parametrize("seed", range(50 * SCALE))
def test_on_numpy_devices(seed):
    check("numpy", seed)


@pytest.mark.parametrize("seed", range(500, 500 + 10 * SCALE))
def test_with_lean_schedules(seed, monkeypatch):
    monkeypatch.setattr(
        "placement.placer.place.build_schedule",
        lambda *given, lean=True: build_schedule(*given, lean=True),
    )
    check("numpy", seed)


@pytest.mark.parametrize(("seed", "as_gpus"), [(1004, False), (1037, True)])
def test_on_opencl(seed, as_gpus):
    assert Setting.drawn("opencl", seed).as_gpus == as_gpus
    check("opencl", seed)


@pytest.mark.parametrize(("seed", "transport"), [(1002, "auto"), (1036, "auto"), (1024, "ray")])
def test_through_ray(seed, transport):
    assert Setting.drawn("ray", seed).transport == transport
    check("ray", seed)


def test_a_small_fault_in_a_pass_fails_with_the_way_to_rerun_it(monkeypatch):
    def slightly_off(primitive, result, operands):
        value = evaluate_primitive(primitive, result, operands)
        return np.asarray(value * 1.000001) if result.dtype.is_floating else value

    monkeypatch.setattr(algebra, "evaluate_primitive", slightly_off)
    with pytest.raises(AssertionError, match="is off by") as failure:
        check("numpy", 1002)
    assert failure.value.__notes__[0].endswith("python -m tests.system.campaign numpy --seed 1002")
