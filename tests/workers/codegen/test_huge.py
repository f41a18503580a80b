"""Tensors, and fused loops, of more elements than 32 bits count: right or refused."""

import numpy as np
import pytest

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import ScatterAdd
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Broadcast, Slice
from dataflow.primitives.pooling import Pool
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.sources import Iota
from dataflow.primitives.window import Window
from dataflow.support.limits import LimitError
from placement.fusion.kernel import Instruction, Kernel
from tests.workers.codegen.harness import SCHEDULES, backend, case, check, given, node, run
from workers.codegen import mapping
from workers.codegen.generate import generate
from workers.codegen.source import Target

GPU = Target("gpu", 1, 80, 1024, 48 << 10)


def kernel(primitive, *types):
    inputs = tuple(TensorType(*type) for type in types)
    step = Instruction(primitive, tuple(range(len(inputs))), primitive.infer(*inputs))
    return Kernel(inputs, (step,), (len(inputs),))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_offsets_pass_32_bits(schedule):
    size = 1 << 17
    counts = node(Iota(dtypes.int64, (size, size), (size, 1)))
    stretched = node(Broadcast((size, size)), given(np.arange(size)))
    corner = Slice(((size - 3, None, 1), (None, None, 1)))
    ((found,),) = run(backend(schedule), [case(node(corner, node(each.add, counts, stretched)))])
    rows, columns = np.ogrid[size - 3 : size, :size]
    np.testing.assert_array_equal(found, rows * size + 2 * columns)


def test_a_small_tensor_on_a_gpu_may_take_wide_steps():
    ranges = [case(node(Iota(dtypes.int64, (n,), (1 << 35,)))) for n in (5, 6)]
    check(backend("gpu"), ranges)
    far = 3 << 29
    pool = Pool(Window((1, far), ((0, 0), (far, far))), (1, 1), each.add)
    ((found,),) = run(backend("gpu"), [case(node(pool, given(np.ones((1, 1, 1, 1), np.float32))))])
    assert found.ravel().tolist() == [0, 1, 0]


def test_a_gpus_work_items_take_several_elements_once_they_would_be_too_many(monkeypatch):
    (stage,) = generate(kernel(each.negative, (dtypes.int8, (1 << 33,))), GPU)
    assert stage.global_size == (1 << 28,)
    monkeypatch.setenv("DATAFLOW_DISABLE", "generic_sizes")
    monkeypatch.setattr(mapping, "_MOST_GPU_ITEMS", 512)
    arrays = (np.arange(size, dtype=np.int16) for size in (1301, 1304))
    check(backend("gpu"), [case(node(each.negative, given(x))) for x in arrays])


@pytest.mark.parametrize(
    "huge",
    [
        kernel(Reduce(each.add, (1,)), (dtypes.int8, (1 << 31, 2))),
        kernel(MatMul(), *[(dtypes.float32, (1 << 26, 2, 2))] * 2),
    ],
)
def test_a_launch_that_a_gpu_could_not_number_is_refused(huge):
    assert generate(huge, Target("cpu"))
    with pytest.raises(LimitError, match="work-items"):
        generate(huge, GPU)


def test_a_scatter_refuses_to_sort_more_indices_than_it_can_number():
    updates = (dtypes.float32, (1 << 31,)), (dtypes.int32, (1 << 31,))
    with pytest.raises(LimitError, match="sorted row"):
        generate(kernel(ScatterAdd(0, 1 << 40), *updates), Target("cpu"))


@pytest.mark.long
def test_a_cpu_loops_over_more_than_32_bits():
    size = (1 << 32) + 5
    counts = node(Iota(dtypes.int64, (size,), (1,)))
    last_bits = node(each.Cast(dtypes.uint8), counts)
    cases = [
        case(node(Reduce(each.add, (0,)), counts)),
        case(node(ArgReduce(largest=True, axis=0), counts)),
    ]
    (total,), (largest,) = run(backend("cpu"), cases)
    assert (total.view(np.uint64).item(), largest.item()) == (size * (size - 1) // 2, size - 1)
    ((stored,),) = run(backend("cpu"), [case(node(Slice((((1 << 31) - 9, None, 1),)), last_bits))])
    assert stored.size > 1 << 31 and stored[-6:].tolist() == [255, 0, 1, 2, 3, 4]
