"""Reductions by shuffles. Any device but the vendor's runs a stand-in with the same lanes."""

from dataclasses import replace

import numpy as np
import pytest

from dataflow.primitives import elementwise as each
from dataflow.primitives.reduction import Reduce
from tests.workers.codegen.harness import DEVICE, backend, case, check, given, node, oclgrind_report
from workers import selftest

NAMES = "nvidia_shuffle", "intel_shuffle"


def cases():
    for shape in [(9, 3), (5, 70), (3, 130), (2, 1100), (1, 5000)]:
        x = given(np.random.default_rng(shape).normal(size=shape).astype(np.float32))
        shifted = node(each.subtract, x, node(Reduce(each.maximum, (1,)), x))
        total = node(Reduce(each.add, (1,)), shifted)
        yield case(node(Reduce(each.add, (1,)), x), node(Reduce(each.minimum, (1,)), x), atol=1e-4)
        yield case(node(each.divide, shifted, total))


@pytest.mark.parametrize("name", NAMES)
def test_they_agree_with_numpy(name):
    device = backend("gpu", features=(name,))
    assert all("SHUFFLE(total" in device.source(x.kernel) for x in cases())
    check(device, cases())


def on_a_simulator():
    check(backend("gpu", features=NAMES[:1]), list(cases())[:8], fenced=False)


def test_oclgrind_finds_no_race():
    assert oclgrind_report(__name__, "on_a_simulator") == ""


def test_the_devices_check_passes_on_the_stand_in():
    device = backend("gpu", features=NAMES[:1], compute_units=1)
    selftest._run_feature(device, replace(DEVICE, forced_schedule="gpu"), NAMES[0])
