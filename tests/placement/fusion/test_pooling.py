"""A convolution and its max-pool as one kernel."""

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives.convolution import Conv
from placement.schedule.program import Launch
from tests.dataflow.oracle import Oracle
from workers.session import LocalSession


def model(activate_first=True, size=2):
    rng = np.random.default_rng(0)
    shapes = (2, 7, 6, 3), (3, 3, 3, 9), (9,)
    feeds = {df.placeholder(df.float32, shape): rng.integers(-3, 4, shape) for shape in shapes}
    x, filters, bias = feeds
    y = df.nn.conv2d(x, filters, 1, "SAME") + bias
    y = df.nn.relu(y) if activate_first else y
    pooled = df.nn.max_pool(y, size, 2, "SAME")
    pooled = pooled if activate_first else df.nn.relu(pooled)
    return y, [pooled, *df.gradients(pooled * pooled, [x, filters, bias])], feeds


def stored_by_convolution(fetches, feeds, driver="numpy"):
    with LocalSession(devices=[df.LogicalDevice("CPU", driver=driver)]) as session:
        np.testing.assert_equal(session.run(fetches, feeds), Oracle().run(fetches, feeds))
        (program,) = session.plan(fetches, feeds)._schedule.programs
    (launch,) = (x for x in program.steps if isinstance(x, Launch) and x.kernel.find(Conv))
    return {value.type.shape for value in launch.outputs}


@pytest.mark.parametrize(("activate_first", "driver"), [(True, "numpy"), (False, None)])
def test_only_the_pool_is_stored(graph, activate_first, driver):
    _, fetches, feeds = model(activate_first)
    assert stored_by_convolution(fetches, feeds, driver) == {(2, 4, 3, 9)}


def test_the_convolution_is_stored_if_it_is_fetched_too(graph):
    y, fetches, feeds = model()
    assert stored_by_convolution([y, *fetches], feeds) == {(2, 7, 6, 9)}


def test_overlapping_windows_have_a_kernel_of_their_own(graph):
    assert stored_by_convolution(*model(size=3)[1:]) == {(2, 7, 6, 9)}


def test_it_can_be_switched_off(graph, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "pooled_convolutions")
    assert stored_by_convolution(*model()[1:]) == {(2, 7, 6, 9)}
