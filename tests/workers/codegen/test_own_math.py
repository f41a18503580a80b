import math

import numpy as np

from dataflow.primitives import elementwise as each
from tests.workers.codegen.harness import backend, case, given, node, run

EXACT = {
    each.exp: np.exp,
    each.tanh: np.tanh,
    each.erf: np.vectorize(math.erf),
    each.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
}


def test_our_functions_are_within_three_ulps_and_the_same_in_any_width():
    sizes = np.concatenate([np.geomspace(1e-30, 87, 50_000), np.linspace(0, 10, 100_001)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    one = case(*(node(function, given(x)) for function in EXACT))
    ((vectors,), (scalars,)) = run(backend("cpu"), [one]), run(backend("gpu"), [one])
    for (function, exact), got, other in zip(EXACT.items(), vectors, scalars, strict=True):
        want = exact(x.astype(np.float64))
        assert np.max(abs(got - want) / np.spacing(np.float32(abs(want)))) < 3, function
        np.testing.assert_array_equal(got, other)


def test_they_are_as_close_on_a_device_that_has_no_fma():
    x = np.concatenate([np.linspace(-87, 87, 50_001), np.linspace(-5, 5, 50_000)]).astype("f")
    one = case(*(node(function, given(x)) for function in EXACT))
    (found,) = run(backend("gpu", has_fma=False), [one])
    assert not np.array_equal(found, run(backend("gpu"), [one])[0])
    for (function, exact), got in zip(EXACT.items(), found, strict=True):
        want = exact(x.astype(np.float64))
        assert np.max(abs(got - want) / np.spacing(np.float32(abs(want)))) < 3, function


def test_they_can_be_switched_off(monkeypatch):
    def source(length):
        return backend("cpu").source(case(node(each.tanh, given(np.ones(length, "f")))).kernel)

    assert "own_tanh" in source(11)
    monkeypatch.setenv("DATAFLOW_DISABLE", "own_math")
    assert "own_tanh" not in source(12)
