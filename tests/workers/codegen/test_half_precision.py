import numpy as np
import pytest

import dataflow as df
from dataflow.dtypes import bfloat16, float16, float32
from dataflow.primitives import elementwise as each
from dataflow.primitives.movement import Concat, Transpose
from tests.workers.codegen.cases import random
from tests.workers.codegen.harness import SCHEDULES, backend, case, check, given, node, run, scalar
from workers.session import LocalSession

halves = pytest.mark.parametrize("half", [float16, bfloat16], ids=str)


@halves
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_op_of_a_fused_chain_rounds_as_numpy_does(schedule, half):
    x, y = given(random(19, 21, dtype=half)), given(random(21, 19, dtype=half))
    scaled = node(each.multiply, x, scalar(0.1, half))
    chain = node(each.divide, node(each.add, scaled, node(Transpose((1, 0)), y)), x)
    check(backend(schedule), [case(chain, rtol=0, atol=0), case(node(Concat(1), x, x), rtol=0)])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_bfloat16_rounds_to_even_and_keeps_what_is_not_a_number(schedule):
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32).ravel()[1:]
    rounded = node(each.Cast(bfloat16), given(x))
    ((narrow, wide),) = run(backend(schedule), [case(rounded, node(each.Cast(float32), rounded))])
    with np.errstate(all="ignore"):
        expected = x.astype(bfloat16).astype(np.float32)
        np.testing.assert_array_equal(narrow.astype(np.float32), expected)
    np.testing.assert_array_equal(wide, expected)


@halves
def test_sums_and_products_accumulate_in_float32_and_variables_stay_half(tmp_path, half):
    x = df.placeholder(half, [None, 3072])
    w = df.Variable(np.ones((3072, 2), half))
    saver = df.train.Saver()
    with LocalSession() as session:
        fetches = [df.reduce_sum(x, 1), x @ w, w.assign_add(w * 0.5)]
        total, product, _ = session.run(fetches, {x: np.ones((2, 3072))})
        path = saver.save(session, tmp_path / "model")
        session.run(w.assign(w * 0))
        saver.restore(session, path)
        restored = session.run(w)
    # A float16 total stops growing at 2048, and a bfloat16 one at 256.
    np.testing.assert_array_equal(total, np.full(2, 3072, half), strict=True)
    np.testing.assert_array_equal(product, np.full((2, 2), 3072, half), strict=True)
    np.testing.assert_array_equal(restored, np.full((3072, 2), 1.5, half), strict=True)
