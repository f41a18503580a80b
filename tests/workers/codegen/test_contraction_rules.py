"""What the contraction generators decide, checked without a driver."""

import itertools

import numpy as np
import pytest

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.errors import UnimplementedError
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.window import Window
from dataflow.support.limits import LimitError
from placement.fusion.kernel import Instruction, Kernel
from placement.targets import winograd
from placement.targets.scratch import scratch_bytes
from placement.targets.sparsity import SparseMatMul
from tests.workers.codegen.harness import SCHEDULES
from workers.codegen.contraction.geometry import Axis
from workers.codegen.products import generate
from workers.codegen.source import Target, define, with_arguments

SAME = Window((1, 1), "SAME")


def kernel(primitive, *shapes):
    inputs = tuple(TensorType(dtypes.float32, shape) for shape in shapes)
    result = primitive.infer(*inputs)
    step = Instruction(winograd.chosen(primitive, result, *inputs), (0, 1), result)
    return Kernel(inputs, (step,), (2,))


def training_step(batch):
    images, outputs, filters = (batch, 14, 14, 32), (batch, 14, 14, 64), (3, 3, 32, 64)
    return [
        kernel(MatMul(), (batch, 784), (784, 200)),
        kernel(MatMul(False, True), (batch, 200), (784, 200)),
        kernel(MatMul(True, False), (batch, 784), (batch, 200)),
        kernel(Conv(SAME), images, filters),
        kernel(ConvInputGrad(SAME, (14, 14)), outputs, filters),
        kernel(ConvFilterGrad(SAME, (3, 3)), images, outputs),
    ]


def arguments(stage):
    return {argument.name: argument.value for argument in stage.arguments}


def test_bands_hold_each_tap_that_reads_the_source_once():
    for sources, taps, stride, dilation, before, pixels in itertools.product(
        (1, 2, 7), (1, 2, 5), (1, 2, 3, 4), (1, 2, 3), (0, 1, 9), (1, 3, 12)
    ):
        axis = Axis(pixels, taps, sources, stride, dilation, before)
        reads = [
            (pixel, tap, pixel * stride + tap * dilation - before)
            for pixel, tap in np.ndindex(pixels, taps)
        ]
        forward = [read for read in reads if 0 <= read[2] < sources]
        backward = [(source, taps - 1 - tap, pixel) for pixel, tap, source in forward]
        for each, expected in ((axis, forward), (axis.transposed(), backward)):
            covered, found = [], []
            for band in each.bands():
                for i in range(band.pixels):
                    covered.append(band.pixel + i * each.spacing)
                    for j in range(band.taps):
                        source = band.source + i * each.stride + j * each.source_step
                        found.append((covered[-1], band.tap + j * each.tap_step, source))
            assert sorted(covered) == list(range(each.pixels)), each
            assert sorted(found) == sorted(expected), each


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_new_batch_size_needs_no_new_source(schedule):
    def names(batch):
        return [
            define(each, stage).name
            for each in training_step(batch)
            for stage in generate(each, Target(schedule))
        ]

    assert names(50) == names(37) and names(64) == names(48)
    # A GPU's sum over whole tiles of the batch has a function that tests no bound.
    unlike = sum(a != b for a, b in zip(names(64), names(50), strict=True))
    assert unlike == (schedule == "gpu")


@pytest.mark.parametrize("units", [2, 7, 32])
def test_a_large_kernel_has_work_for_every_core(units):
    for each in training_step(512):
        items = max(np.prod(s.global_size) for s in generate(each, Target("cpu", 8, units))
                    if not s.label.endswith(("_filters", "add_splits")))  # fmt: skip
        assert items >= 0.9 * units * -(-items // units)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_tall_sum_is_split_within_its_scratch_unless_switched_off(schedule, monkeypatch):
    tall, target = training_step(64)[-1], Target(schedule, compute_units=80)
    _, adding = generate(tall, target)
    needed = arguments(adding)["splits"] * tall.body[0].type.nbytes
    assert tall.body[0].type.nbytes < needed <= scratch_bytes(tall)
    monkeypatch.setenv("DATAFLOW_DISABLE", "split_sums")
    assert len(generate(tall, target)) == 1


@pytest.mark.parametrize("units", [1, 2, 6, 7, 32])
def test_cores_take_whole_rows_of_a_large_matrix_that_one_row_multiplies(units, monkeypatch):
    def splits(each):
        return arguments(generate(each, Target("cpu", 8, units))[0])["splits"]

    large = kernel(MatMul(), (1, 600), (600, 900))
    assert splits(large) == min(units, 8)
    assert splits(large) * large.body[0].type.nbytes <= scratch_bytes(large)
    assert splits(kernel(MatMul(), (1, 256), (256, 1000))) == 1
    assert splits(kernel(MatMul(False, True), (1, 600), (900, 600))) == 1
    assert splits(kernel(MatMul(), (1, 600), (600, 50_000))) == 1
    monkeypatch.setenv("DATAFLOW_DISABLE", "split_sums")
    assert splits(large) == 1


def test_strips_are_used_unless_switched_off(monkeypatch):
    narrow = kernel(Conv(SAME), (2, 31, 31, 3), (3, 3, 3, 19))
    assert generate(narrow, Target("cpu"))[-1].label == "cpu_strip_convolution"
    monkeypatch.setenv("DATAFLOW_DISABLE", "strips")
    assert generate(narrow, Target("cpu"))[-1].label == "cpu_convolution"


def test_small_batched_products_fetch_the_next_matrix_unless_switched_off(monkeypatch):
    batched = kernel(MatMul(), (8, 60, 30), (8, 30, 60))
    assert "PREFETCH(next_b" in generate(batched, Target("cpu"))[0].body
    monkeypatch.setenv("DATAFLOW_DISABLE", "fetch_ahead")
    assert "next_b" not in generate(batched, Target("cpu"))[0].body


def test_a_narrow_product_neither_packs_its_transposed_operand_nor_pads_its_tile():
    def body(columns):
        gradient = kernel(MatMul(transpose_a=True), (900, 96), (900, columns))
        return generate(gradient, Target("cpu", 16, sizes_vary=True))[0].body

    assert "strips[" not in body(16) and "VECTORS = 1," in body(16)
    assert "strips[" in body(128) and "VECTORS = 4," in body(128)


def test_a_pointwise_convolution_is_a_plain_product():
    (stage,) = generate(kernel(Conv(SAME), (2, 9, 9, 40), (1, 1, 40, 50)), Target("cpu"))
    assert stage.label == "cpu_product"


def test_the_lists_of_a_large_sparse_operand_are_made_a_part_at_a_time():
    large = kernel(SparseMatMul(), (100_000, 1024), (1024, 512))
    assert scratch_bytes(large) <= 6 << 20
    parts = [arguments(x) for x in generate(large, Target("cpu")) if x.label == "cpu_list_nonzeros"]
    assert sum(part["lines"] for part in parts) == 100_000
    assert max(part["lines"] * part["inner"] for part in parts) <= 1 << 20


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_attention_over_any_length_takes_few_functions(schedule):
    target, names = Target(schedule, sizes_vary=True), set()
    for length in range(2, 400, 7):
        scores = kernel(MatMul(False, True), (8, length, 32), (8, length, 32))
        for each in (scores, kernel(MatMul(), (8, length, length), (8, length, 32))):
            stages = (with_arguments(each, x, target) for x in generate(each, target))
            names |= {define(each, stage).name for stage in stages}
    assert len(names) == 2


def test_scratch_is_small_beside_the_operands():
    *products, forward, backward, tall = training_step(64)
    assert [scratch_bytes(each) for each in products] == [0, 0, 0]
    for each in (forward, backward):
        assert scratch_bytes(each) <= 2 * each.inputs[1].nbytes
    assert scratch_bytes(tall) <= sum(x.nbytes for x in tall.inputs) / 4


def test_a_gpu_indexes_with_64_bits_only_where_it_must():
    for rows, index in ((1 << 10, np.int32), (1 << 22, np.int64)):
        (stage,) = generate(kernel(MatMul(), (rows, 1024), (1024, 1024)), Target("gpu"))
        assert {type(value) for value in arguments(stage).values()} == {index}


def test_an_axis_too_long_to_index_is_refused():
    with pytest.raises(LimitError, match="pixels along a side"):
        generate(kernel(Conv(SAME), (1, 1, 1 << 31, 1), (1, 3, 1, 1)), Target("cpu"))
    with pytest.raises(LimitError, match="weights for each output"):
        generate(kernel(Conv(SAME), (1, 2, 2, 1 << 28), (2, 2, 1 << 28, 1)), Target("cpu"))


def test_a_gpu_without_room_for_a_tile_is_refused():
    with pytest.raises(UnimplementedError, match="local memory"):
        generate(training_step(8)[0], Target("gpu", local_memory=64))
