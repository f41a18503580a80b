import numpy as np
import pytest

import dataflow as df
from dataflow.dtypes import float16
from dataflow.primitives import elementwise as each
from dataflow.primitives.movement import Concat, Transpose
from tests.workers.codegen.cases import random
from tests.workers.codegen.harness import SCHEDULES, backend, case, check, given, node, scalar
from workers.session import LocalSession


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_op_of_a_fused_chain_rounds_as_numpy_does(schedule):
    x, y = given(random(19, 21, dtype="float16")), given(random(21, 19, dtype="float16"))
    scaled = node(each.multiply, x, scalar(0.1, np.float16))
    chain = node(each.divide, node(each.add, scaled, node(Transpose((1, 0)), y)), x)
    check(backend(schedule), [case(chain, rtol=0, atol=0), case(node(Concat(1), x, x), rtol=0)])


def test_sums_and_products_accumulate_in_float32_and_variables_stay_float16(tmp_path):
    x = df.placeholder(float16, [None, 3000])
    w = df.Variable(np.ones((3000, 2), np.float16))
    saver = df.train.Saver()
    with LocalSession() as session:
        fetches = [df.reduce_sum(x, 1), x @ w, w.assign_add(w * 0.5)]
        total, product, _ = session.run(fetches, {x: np.ones((2, 3000))})
        path = saver.save(session, tmp_path / "model")
        session.run(w.assign(w * 0))
        saver.restore(session, path)
        restored = session.run(w)
    # A float16 total stops growing at 2048.
    np.testing.assert_array_equal(total, np.full(2, 3000, np.float16), strict=True)
    np.testing.assert_array_equal(product, np.full((2, 2), 3000, np.float16), strict=True)
    np.testing.assert_array_equal(restored, np.full((3000, 2), 1.5, np.float16), strict=True)
