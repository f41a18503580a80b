"""Products and convolutions of half floats on a GPU's matrix instructions.

Any other device runs each instruction's stand-in, so all but the instruction itself is tested.
"""

import subprocess
import sys
from dataclasses import replace
from itertools import product as every

import numpy as np
import pytest

from dataflow import dtypes
from dataflow.core.device_names import DeviceName
from dataflow.primitives.window import Window
from tests.workers.codegen.contractions import FLIPS, alternating, convolutions, plain, product
from tests.workers.codegen.harness import (
    DEVICE,
    backend,
    check,
    cpu_device,
    given,
    node,
    oclgrind_report,
)
from workers import selftest
from workers.backends.opencl import OpenCLBackend
from workers.codegen.generate import generate
from workers.codegen.gpu.instructions import MATRIX_INSTRUCTIONS
from workers.codegen.gpu.layouts import INNER, LINE, LocalTile, point
from workers.codegen.source import render

ODD = Window((2, 1), ((1, 2), (1, 0)), (1, 2))

# The manuals' formulas: from a lane and an element's place to A[m, k], B[k, n] and C[m, n].
# They agree with CUTLASS's traits, Composable Kernel's tests, and Intel's emulation in its samples.
MMA = (
    lambda lane, i: (lane // 4 + 8 * (i in (2, 3, 6, 7)), lane % 4 * 2 + i % 2 + 8 * (i >= 4)),
    lambda lane, i: (lane % 4 * 2 + i % 2 + 8 * (i >= 2), lane // 4),
    lambda lane, i: (lane // 4 + 8 * (i >= 2), lane % 4 * 2 + i % 2),
)
MANUALS = {
    "nvidia_mma_staged": (32, (16, 8, 16), *MMA),
    "nvidia_mma": (32, (16, 8, 16), *MMA),
    "amd_mfma": (
        64,
        (16, 16, 16),
        lambda lane, i: (lane % 16, lane // 16 * 4 + i),
        lambda lane, i: (lane // 16 * 4 + i, lane % 16),
        lambda lane, i: (lane // 16 * 4 + i, lane % 16),
    ),
    "amd_wmma": (
        32,
        (16, 16, 16),
        lambda lane, i: (lane % 16, i),
        lambda lane, i: (i, lane % 16),
        lambda lane, i: (2 * i + lane // 16, lane % 16),
    ),
    "intel_dpas8": (
        8,
        (8, 8, 16),
        lambda lane, i: (i // 2, 2 * lane + i % 2),
        lambda lane, i: (i, lane),
        lambda lane, i: (i, lane),
    ),
    "intel_dpas16": (
        16,
        (8, 16, 16),
        lambda lane, i: (i, lane),
        lambda lane, i: (i, lane),
        lambda lane, i: (i, lane),
    ),
}


@pytest.mark.parametrize("name", MATRIX_INSTRUCTIONS)
def test_the_layouts_are_the_manuals(name):
    each, (lanes, shape, *formulas) = MATRIX_INSTRUCTIONS[name], MANUALS[name]
    assert (each.lanes, (each.a.extent(LINE), each.b.extent(LINE), each.depth)) == (lanes, shape)
    for layout, formula in zip((each.a, each.b.transposed(), each.c), formulas, strict=True):
        for lane, i in every(range(lanes), range(layout.width)):
            assert point(layout.items + layout.fragment, i * lanes + lane) == formula(lane, i)


@pytest.mark.parametrize("length", [16, 32, 64, 128])
def test_a_swizzle_moves_no_two_elements_together_and_spreads_eight_lines_over_the_banks(length):
    tile = LocalTile("", dtypes.float16, (32, length), INNER)
    offsets = np.array([[sum(tile.terms((y, x))) for x in range(length)] for y in range(32)])
    assert sorted(offsets.flat) == list(range(tile.size))
    for top, left in every(range(0, 32, 8), range(0, length, 8)):
        assert len(set((offsets[top : top + 8, left : left + 8] // 2 % 32).flat)) == 32


def in_half(result, *types):
    pairs = zip(result.inputs, types * 2, strict=False)
    operands = (given(x.primitive.array.astype(type.dtype)) for x, type in pairs)
    return node(replace(result.primitive, wide_result=True), *operands)


def with_instruction(name):
    return backend("gpu", compute_units=1, features=(name,))


def cases(name, seed):
    """Each order of each operand, in runs of 8 and of 1, with a ring of tiles that comes round."""
    rng = np.random.default_rng(seed)
    results = [
        product(rng, 136, 168, 120, FLIPS[seed % 4]),
        product(rng, 37, 45, 22, FLIPS[3 - seed % 4], (2,)),
        convolutions(rng, (2, 7, 6, 8), (3, 2, 8, 24), ODD)[seed % 3],
    ]
    types = dtypes.bfloat16, dtypes.float16
    made = alternating(rng, [in_half(x, types[(seed + n) % 2]) for n, x in enumerate(results)])
    target = with_instruction(name).target
    assert all(generate(each.kernel, target)[0].features == (name,) for each in made)
    return made


@pytest.mark.parametrize(("seed", "name"), list(enumerate(MATRIX_INSTRUCTIONS)))
def test_each_instruction_agrees_with_numpy(name, seed):
    check(with_instruction(name), cases(name, seed))


@pytest.mark.long
@pytest.mark.parametrize("name", MATRIX_INSTRUCTIONS)
def test_each_instruction_in_every_order(name):
    split = in_half(product(np.random.default_rng(0), 16, 2100, 24, FLIPS[2]), dtypes.bfloat16)
    check(with_instruction(name), [x for seed in range(4) for x in cases(name, seed)])
    check(backend("gpu", compute_units=9, features=(name,)), [plain(split)])


def test_halves_are_widened_where_no_instruction_takes_them():
    rng = np.random.default_rng(0)
    mixed = in_half(product(rng, 40, 24, 33), dtypes.bfloat16, dtypes.float16)
    assert not generate(plain(mixed).kernel, with_instruction("amd_mfma").target)[0].features
    one = in_half(product(rng, 19, 24, 32, FLIPS[2]), dtypes.bfloat16, dtypes.float32)
    check(backend("gpu", features=()), [plain(mixed), plain(one)])


def checked_on_the_device(name):
    """The labels of the stages that used the instruction."""
    device, used = OpenCLBackend(cpu_device(), target=with_instruction(name).target), set()

    def note(target, kernels, stages):
        used.update(stage.label for each in stages for stage, _ in each if stage.features)
        return target

    device.tune = note
    gpu = replace(DEVICE, name=DeviceName(0, "GPU", 0))
    selftest._run_feature(device, gpu, name)
    return used


@pytest.mark.long
@pytest.mark.parametrize("name", MATRIX_INSTRUCTIONS)
def test_a_stand_in_passes_the_check_that_a_device_must(name):
    labels = {"gpu_product", "gpu_convolution", "attention_by_targets", "attention_by_sources"}
    assert checked_on_the_device(name) == labels


def test_the_check_catches_an_instruction_whose_layout_is_another(monkeypatch):
    def exchanging_rows(template, **names):
        return render(template, **names).replace("vload4(0, sums)", "vload4(0, sums).s1023")

    monkeypatch.setenv("DATAFLOW_DISABLE", "kernel_cache")
    monkeypatch.setattr("workers.codegen.gpu.render.render", exchanging_rows)
    check = selftest.FEATURES["amd_mfma"]
    monkeypatch.setitem(selftest.FEATURES, "amd_mfma", lambda given: check(given)[2:3])
    with pytest.raises(selftest.Mismatch):
        checked_on_the_device("amd_mfma")


def small_cases():
    rng = np.random.default_rng(0)
    for number, name in enumerate(MATRIX_INSTRUCTIONS):
        half = (dtypes.bfloat16, dtypes.float16)[number % 2]
        result = in_half(product(rng, 24, 40 + number % 2, 24, FLIPS[number % 4]), half)
        check(with_instruction(name), [plain(result)], fenced=False)


def test_oclgrind_finds_no_race_or_overrun():
    assert oclgrind_report(__name__, "small_cases") == ""


@pytest.mark.long
def test_the_stand_ins_run_on_rusticl(rusticl):
    command = [sys.executable, "-c", f"from {__name__} import small_cases; small_cases()"]
    subprocess.run(command, env=rusticl | {"DATAFLOW_TEST_DRIVER": "gpu"}, check=True, timeout=600)
