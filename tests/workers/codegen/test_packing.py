"""A CPU's contractions of half-precision operands: widened as they are read, or paired."""

import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from dataflow import dtypes
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.window import Window
from dataflow.support import system
from placement.targets.winograd import chosen
from tests.workers.codegen.contractions import (
    FLIPS,
    alternating,
    convolutions,
    heads,
    plain,
    pooled_convolutions,
    product,
    small,
)
from tests.workers.codegen.harness import (
    DEVICE,
    backend,
    check,
    cpu_device,
    node,
    oclgrind_report,
)
from workers import selftest
from workers.backends import features
from workers.backends.opencl import OpenCLBackend, target_of
from workers.codegen.contraction.packing import INSTRUCTION, STAND_IN
from workers.codegen.generate import generate
from workers.codegen.source import Target, define, program_source

BFLOAT = dtypes.bfloat16.dtype
ZEN_4 = Target("cpu", vector_width=16, driver="pocl", features=(INSTRUCTION,))


@pytest.fixture
def rng():
    return np.random.default_rng(11)


def pairing(**limits):
    """It has the instruction itself where the processor does."""
    found = target_of(cpu_device()).features or (STAND_IN,)
    return backend("cpu", features=found, **limits)


def test_pairs_over_several_passes_and_splits(rng):
    results = [
        product(rng, 31, 1060, 150, FLIPS[1], dtype=BFLOAT),
        product(rng, 53, 2051, 21, FLIPS[2], dtype=BFLOAT),
    ]
    cases = alternating(rng, results)
    assert all("dot_pairs" in pairing().source(each.kernel) for each in cases)
    check(pairing(compute_units=3), cases)


def test_halves_are_widened_as_they_are_packed(rng):
    mixed = small(rng, (13, 530)), small(rng, (45, 530), np.float16)
    results = [
        product(rng, 31, 531, 45, dtype=BFLOAT),
        node(MatMul(False, True, wide_result=True), *mixed),
        product(rng, 1, 301, 2077, dtype=BFLOAT),
        product(rng, 523, 301, 203, FLIPS[1], dtype=BFLOAT, sparse=0),
    ]
    cases, widening = alternating(rng, results), backend("cpu", features=(), compute_units=3)
    assert "cpu_sparse_product" in widening.source(cases[-1].kernel)
    check(widening, cases)


def test_convolutions_multiply_pairs(rng):
    """Regions have odd counts of pixels, and runs of channels end inside a vector."""
    results = convolutions(rng, (3, 13, 11, 22), (3, 3, 22, 70), Window((2, 1), "SAME"), BFLOAT)
    cases = alternating(rng, results)
    assert all("dot_pairs" in pairing().source(each.kernel) for each in cases)
    check(pairing(compute_units=3), cases)


@pytest.mark.long
@pytest.mark.parametrize("half", [BFLOAT, np.float16], ids=["bfloat16", "float16"])
def test_every_method_of_convolution_widens_halves(rng, half):
    same, strided = Window((1, 1), "SAME"), Window((2, 2), "VALID")
    shapes = [
        ((2, 12, 11, 13), (3, 3, 13, 20), same),
        ((2, 17, 19, 3), (3, 3, 3, 20), strided),
        ((2, 5, 5, 42), (3, 2, 21, 38), strided),
        ((2, 9, 9, 20), (3, 3, 1, 20), same),
        ((2, 9, 9, 5), (2, 2, 1, 10), strided),
    ]
    results = [x for each in shapes for x in convolutions(rng, *each, half)]
    marked = (node(chosen(x.primitive, x.type, *x.operand_types), *x.inputs) for x in results)
    cases = alternating(rng, marked)
    cases += pooled_convolutions(rng, (2, 10, 9, 16), (3, 3, 16, 24), same, dtype=half)
    widening = backend("cpu", features=())
    source = "".join(widening.source(x.kernel) for x in cases)
    methods = "winograd_filter strip_filter narrow pack_filters depthwise_filter pooled_filter"
    assert [x for x in methods.split() if f"cpu_{x}" not in source] == []
    check(widening, cases)


def run_ragged_products():
    """With an infinity after each row's last term, which an odd sum must not pair with it."""
    rng = np.random.default_rng(0)
    results = [
        product(rng, 9, inner, 19, flips, dtype=BFLOAT) for flips in FLIPS for inner in (37, 6)
    ]
    for result in results[::2]:
        for operand in result.inputs:
            operand.primitive.array[1, 0] = np.inf
    results.append(heads(rng, 7, 9, 5, FLIPS[1], (-3, -4, -2), BFLOAT))
    results += convolutions(rng, (1, 4, 5, 18), (3, 2, 18, 17), Window((1, 2), "SAME"), BFLOAT)
    vectors = [
        product(rng, 1, 37, 21, FLIPS[1], dtype=BFLOAT),
        product(rng, 21, 37, 1, FLIPS[2], dtype=np.float16),
    ]
    with np.errstate(invalid="ignore"):
        paired = backend("cpu", vector_width=16, features=(STAND_IN,))
        check(paired, map(plain, results), fenced=False)
        check(backend("cpu", vector_width=8), map(plain, results[::2] + vectors), fenced=False)


def test_ragged_products_stay_within_their_operands():
    assert oclgrind_report(__name__, "run_ragged_products") == ""


@pytest.mark.parametrize("flips", FLIPS[1:3], ids=["forward", "to weights"])
def test_the_inner_loop_is_the_instruction_and_its_loads(flips, rng):
    clang = next(filter(None, map(shutil.which, ("clang-15", "clang"))), None)
    if not clang and "CI" not in os.environ:
        pytest.skip("Clang, which comes with Debian's PoCL, is not installed.")
    kernel = plain(product(rng, 96, 768, 256, flips, dtype=BFLOAT)).kernel
    (stage,) = generate(kernel, ZEN_4)
    assert stage.features == (INSTRUCTION,)
    command = [clang, "-x", "cl", "-cl-std=CL1.2", "-w", "-O3", "-S", "-o", "-", "-"]
    command += ["-target", "x86_64-linux-gnu", "-march=skylake-avx512"]
    source = program_source([define(kernel, stage)], ZEN_4)
    assembly = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
    blocks = re.split(r"(?m)^(?:\.LBB|# %bb)", assembly.stdout)
    loop = max(blocks, key=lambda block: block.count("vdpbf16ps"))
    names = re.findall(r"(?m)^\t(v\w+)\t.*zmm", loop)
    # Four steps of a tile of 6 x 4 vectors. A spill or a copy would be one instruction more.
    assert names.count("vdpbf16ps") == 4 * 6 * 4
    assert len(names) == 4 * (6 * 4 + 6 + 4)


def test_only_a_processor_that_gains_is_offered_the_instruction(monkeypatch):
    def offered(traits, **changes):
        monkeypatch.setattr(system, "processor_traits", lambda: frozenset(traits.split()))
        return list(features.offered(cpu_device(), replace(ZEN_4, **changes)))

    assert offered("AuthenticAMD avx512f avx512_bf16") == [INSTRUCTION]
    assert offered("AuthenticAMD avx512f avx512_bf16", driver="intel") == []
    assert offered("AuthenticAMD avx2") == offered("GenuineIntel avx512_bf16") == []
    monkeypatch.setenv("DATAFLOW_DISABLE", "bfloat16_pairs")
    assert offered("AuthenticAMD avx512f avx512_bf16") == []


def test_the_check_of_the_instruction_passes_on_its_stand_in(monkeypatch):
    monkeypatch.setitem(selftest.FEATURES, STAND_IN, selftest.FEATURES[INSTRUCTION])
    target = replace(target_of(cpu_device()), compute_units=1, features=(STAND_IN,))
    selftest._run_feature(OpenCLBackend(cpu_device(), target=target), DEVICE, STAND_IN)
