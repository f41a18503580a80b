"""Attention's kernels, against its decomposition in float64."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from dataflow import dtypes
from dataflow.ir.attention import Change, FlashAttention, FlashAttentionGrad, Step
from dataflow.ir.strides import Strides
from dataflow.primitives.movement import Slice
from tests.workers.codegen.harness import backend, case, given, node, oclgrind_report, run
from workers.backends.opencl import OpenCLBackend
from workers.codegen.contraction.packing import STAND_IN
from workers.codegen.functions import Functions
from workers.codegen.generate import generate
from workers.codegen.gpu.instructions import MATRIX_INSTRUCTIONS

LOWEST = float(np.finfo("f").min)
BFLOAT16 = dtypes.bfloat16.dtype


class Problem:
    """Random operands, to which steps are added."""

    def __init__(self, batch, heads, groups, targets, sources, depth, value_depth, dtype="f"):
        self.rng = np.random.default_rng(0)
        self.scores = batch, heads, targets, sources
        self.query = self.normal(batch, targets, heads, depth).astype(dtype)
        self.key = self.normal(batch, sources, groups, depth).astype(dtype)
        self.value = self.normal(batch, sources, groups, value_depth).astype(dtype)
        self.grad = self.normal(batch, targets, heads, value_depth).astype(dtype)
        self.steps, self.operands, self.dropout = [], [], []
        self.scale(np.full((1, 1, 1, 1), depth**-0.5, "f"))

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype("f")

    def shape(self, axes):
        return [size if name in axes else 1 for name, size in zip("bhts", self.scores, strict=True)]

    def add(self, step, *operands):
        self.steps.append(step)
        self.operands += operands
        return self

    def scale(self, factor):
        return self.add(Step(Change.SCALE), factor)

    def cap(self):
        return self.add(Step(Change.TANH)).scale(self.normal(*self.shape("h")) * 3)

    def bias(self, axes, hiding=0.0):
        bias = self.normal(*self.shape(axes))
        bias[..., bias.shape[3] // 2 :] += hiding
        return self.add(Step(Change.BIAS), bias)

    def mask(self, axes, keeps=True, fill=-np.inf):
        """It hides some at random, the last third, and all from one target or example."""
        kept = self.rng.random(self.shape(axes)) < 0.8
        kept[..., kept.shape[3] * 2 // 3 + 1 :] = kept[-1, :, -1] = False
        return self.add(Step(Change.MASK, keeps, fill), kept == keeps)

    def order(self, offset=0, keeps=True, fill=-np.inf):
        targets, sources = (np.arange(x).reshape(1, 1, 1, x) for x in self.scores[2:])
        return self.add(Step(Change.ORDER, keeps, fill), sources, targets.mT + offset)

    def drop(self):
        starts = np.arange(np.prod(self.scores[:3])).reshape(self.shape("bht")) * self.scores[3]
        scalars = np.int64(3), np.int64(-(7**20)), np.float32(0.7), np.float32(1 / 0.7)
        self.dropout = [starts + (1 << 35), *(x.reshape(1, 1, 1, 1) for x in scalars)]
        return self

    def check(self, device, forward=(0, 1, 2), backward=(0, 1, 2), tolerance=2e-5):
        how = tuple(self.steps), bool(self.dropout)
        rows, others = [self.query, self.key, self.value], self.operands + self.dropout
        saved = exactly(FlashAttention(*how), range(3), rows + others)
        given_back = [*rows, self.grad, *(x.clip(LOWEST).astype("f") for x in saved), *others]
        for op, wanted, operands, expected in (
            (FlashAttention(*how), forward, rows + others, rows + others),
            (FlashAttentionGrad(*how), backward, given_back, [*rows, self.grad, *saved, *others]),
        ):
            if wanted:
                (found,) = run(device, [kernel_of(op, wanted, operands)])
                for got, exact in zip(found, exactly(op, wanted, expected), strict=True):
                    exact = exact.clip(LOWEST)
                    np.testing.assert_allclose(got, exact, 5 * tolerance, tolerance)


def exactly(op, wanted, operands):
    wide = [x if x.dtype.kind in "bi" else x.astype("d") for x in operands]
    return list(op.evaluate_several(wanted, *wide).values())


def kernel_of(op, wanted, operands):
    inputs = list(map(given, operands))
    return case(*(node(replace(op, result=number), *inputs) for number in wanted))


def test_causal_grouped_heads_on_few_groups_and_many_cores():
    Problem(1, 3, 1, 301, 301, 24, 16).order().check(backend("cpu", compute_units=4))


def test_masks_that_hide_whole_rows_and_dropout_on_ragged_sizes():
    problem = Problem(2, 2, 2, 37, 203, 13, 5).mask("bts").mask("bs", keeps=False).drop()
    problem.check(backend("cpu", vector_width=4))


def test_a_cap_and_biases_with_their_gradient():
    problem = Problem(2, 4, 2, 45, 210, 8, 19).cap().bias("hts", hiding=-1e4).bias("bs")
    problem.check(backend("cpu", vector_width=16), backward=range(4))


def test_a_row_that_a_finite_number_hides_attends_evenly():
    problem = (
        Problem(1, 1, 1, 20, 200, 8, 8).mask("ts", fill=-1e9).order(-60, keeps=False, fill=-1e9)
    )
    problem.check(backend("cpu"), forward=(0,), backward=(1, 2))


def test_a_nan_among_biases_that_hide_is_not_skipped():
    problem = Problem(1, 1, 1, 20, 30, 8, 8).bias("ts", hiding=-np.inf)
    problem.operands[-1][..., 5, -1] = np.nan
    problem.check(backend("cpu"), forward=(0,), backward=())


@pytest.mark.parametrize("targets", [1, 2])
def test_a_decoder_s_step(targets):
    problem = Problem(3, 4, 2, targets, 203, 20, 9).bias("hs").order(150).mask("bts").cap()
    (problem if targets == 1 else Problem(2, 2, 1, 2, 7, 3, 8).mask("bs")).check(
        backend("cpu"), backward=()
    )


@pytest.mark.parametrize("features, tolerance", [((), 2e-5), ((STAND_IN,), 2e-2)])
def test_bfloat16_is_read_as_it_is(features, tolerance):
    problem = Problem(1, 2, 1, 35, 101, 19, 32, BFLOAT16).order(41)
    problem.check(backend("cpu", features=features), tolerance=tolerance)


def test_operands_are_read_through_views():
    packed = np.random.default_rng(0).normal(size=(2, 2, 30, 24)).astype("f")
    whole = Strides.dense(packed.shape)

    def third(number, length):
        spans = (None, None, 1), (None, None, 1), (0, length, 1), (8 * number, 8 * number + 8, 1)
        repeated = whole.sliced(Slice(spans)).reshaped((2, 2, 1, length, 8))
        repeated = repeated.broadcast((2, 2, 3, length, 8)).reshaped((2, 6, length, 8))
        return repeated.transposed((0, 2, 1, 3))

    views = third(0, 30), third(1, 17), third(2, 17)
    ((found,),) = run(backend("cpu"), [kernel_of(FlashAttention(views=views), [0], [packed] * 3)])
    query, key, value = np.split(packed.repeat(3, 1).transpose(0, 2, 1, 3), 3, -1)
    (expected,) = exactly(FlashAttention(), [0], [query, key[:, :17], value[:, :17]])
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_a_gpu_skips_blocks_drops_weights_and_gives_zeros_to_hidden_rows():
    Problem(2, 2, 1, 70, 131, 19, 5).mask("bts").order(3).drop().check(backend("gpu"))


@pytest.mark.parametrize("depth", [5, 8])
def test_a_gpu_also_stores_its_output_rounded(depth):
    x = Problem(1, 2, 2, 19, 21, 4, depth, BFLOAT16)
    op, operands = FlashAttention(tuple(x.steps), rounds=True), [x.query, x.key, x.value]
    kernel = kernel_of(op, [3, 0], operands + x.operands)
    ((rounded, output),) = run(backend("gpu", max_work_group_size=32), [kernel])
    np.testing.assert_allclose(output, exactly(op, [0], operands + x.operands)[0], atol=2e-5)
    np.testing.assert_array_equal(rounded, output.astype(BFLOAT16))


def small_gpu_problem():
    problem = Problem(1, 2, 2, 19, 21, 3, 6, BFLOAT16).cap().bias("hts").mask("s", False, -1e9)
    problem.order(2).check(backend("gpu", max_work_group_size=32), backward=range(4))


@pytest.mark.long
@pytest.mark.parametrize("name", ["", *MATRIX_INSTRUCTIONS])
def test_a_gpu_s_large_blocks(name):
    """Whole blocks, heads that are too deep for one work-group, and a sliding window."""
    dtype, tolerance = (BFLOAT16, 3e-2) if name else ("f", 2e-5)
    device = backend("gpu", features=(name,) * bool(name), local_memory=64 << 10)
    Problem(1, 2, 1, 256, 256, 64, 64, dtype).order().check(device, tolerance=tolerance)
    problem = Problem(1, 1, 1, 150, 141, 48, 264, dtype).order(5).order(-70, keeps=False).drop()
    problem.check(device, tolerance=tolerance)


def on_instruction(name, dtype=BFLOAT16, targets=45):
    problem = Problem(1, 2, 1, targets, targets + 9, 24, 16, dtype).order(4)
    device = backend("gpu", features=(name,))
    op = FlashAttention(tuple(problem.steps))
    forward = kernel_of(op, [0], [problem.query, problem.key, problem.value, *problem.operands])
    assert generate(forward.kernel, device.target)[0].features == (name,)
    problem.check(device, tolerance=2e-2 if dtype is BFLOAT16 else 3e-3)


@pytest.mark.parametrize(("name", "dtype"), [("nvidia_mma_staged", BFLOAT16), ("amd_mfma", "e")])
def test_matrix_instructions_multiply_half_floats(name, dtype):
    on_instruction(name, dtype)


def small_problems_on_instructions():
    for name in MATRIX_INSTRUCTIONS:
        on_instruction(name, targets=20)


@pytest.mark.long
def test_the_stand_ins_have_no_races():
    assert oclgrind_report(__name__, "small_problems_on_instructions", timeout=900) == ""


@pytest.mark.long
@pytest.mark.parametrize("call", ["small_gpu_problem()", "small_problems_on_instructions()"])
def test_a_gpu_s_kernels_on_rusticl(rusticl, call):
    command = [sys.executable, "-c", f"from {__name__} import *; {call}"]
    subprocess.run(command, env=rusticl | {"DATAFLOW_TEST_DRIVER": "gpu"}, check=True, timeout=900)


def test_a_small_gpu_gives_a_bias_s_gradient_with_no_races():
    assert oclgrind_report(__name__, "small_gpu_problem") == ""


@pytest.mark.long
def test_a_gpu_reads_views_with_a_function_for_any_sizes():
    packed = np.random.default_rng(0).normal(size=(2, 41, 2, 25)).astype("f")
    backwards = (None, None, -1)
    spans = [((None, None, 1), backwards, (None, None, 1), (n, n + 8, 1)) for n in (0, 9, 17)]
    views = tuple(Strides.dense(packed.shape).sliced(Slice(x)) for x in spans)
    attention = kernel_of(FlashAttention(views=views), [0], [packed] * 3)
    device = OpenCLBackend(backend("gpu").device, target=backend("gpu").target)
    device._functions = Functions(
        device.target, lambda x, y: generate(x, replace(y, sizes_vary=True))
    )
    (expected,) = exactly(FlashAttention(), [0], [x.read(packed) for x in views])
    for each in (backend("gpu"), device):
        np.testing.assert_allclose(run(each, [attention])[0][0], expected, atol=2e-5)
