"""Kernels share functions, and source is written once for like devices and later runs."""

import threading

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives import elementwise as each
from dataflow.primitives.window import Window
from tests.workers.codegen import contractions
from tests.workers.codegen.harness import backend, case, check, given, node, run, scalar
from tests.workers.codegen.test_functions import names
from workers.backends.compiler import Compiler
from workers.backends.opencl import OpenCLBackend
from workers.codegen import functions, stored_source
from workers.codegen.functions import Functions
from workers.codegen.generate import generate
from workers.codegen.source import Target

WIDE = Target("cpu", vector_width=16)


def stages_of_a_network(rng, widths, stride, taps):
    """Each halves the image and widens it."""
    window, side = Window((stride, stride), "SAME"), 7 << len(widths) - 1
    return [
        contractions.plain(result)
        for n, width in enumerate(widths)
        for result in contractions.convolutions(
            rng, (1, side >> n, side >> n, width), (taps, taps, width, width), window
        )
    ]


def fresh_backend():
    return OpenCLBackend(backend("cpu").device, target=backend("cpu").target)


@pytest.mark.parametrize(("stride", "taps"), [(1, 1), (1, 3), (2, 3)])
def test_a_large_plans_products_share_functions(stride, taps, monkeypatch):
    cases = stages_of_a_network(np.random.default_rng(0), (128, 192, 256, 320), stride, taps)

    def count():
        return len(names(Functions(WIDE, generate).for_plan([x.kernel for x in cases])))

    alone = count()
    monkeypatch.setattr(functions, "_MANY_PRODUCTS", len(cases) + 1)
    assert count() == alone
    monkeypatch.setattr(functions, "_MANY_PRODUCTS", len(cases))
    assert count() <= alone / 2
    monkeypatch.setenv("DATAFLOW_DISABLE", "generic_sizes")
    assert count() == alone


def test_a_second_batch_size_finds_the_shared_functions(local_session, monkeypatch):
    x = images = df.placeholder(df.float32, [None, 16, 16, 64])
    for width in (128, 192, 64):
        x = df.nn.relu(df.nn.conv2d(x, df.Variable(df.ones([1, 1, x.shape[3], width])), 1, "SAME"))
    monkeypatch.setattr(functions, "_MANY_PRODUCTS", 3)
    built, programs = [], Compiler.programs

    def noting(self, definitions):
        built.append({x.name for x in definitions if x.name.startswith("cpu_")})
        return programs(self, definitions)

    session = local_session(devices=1)
    session.run(df.global_variables_initializer())
    monkeypatch.setattr(Compiler, "programs", noting)
    for rows in (4, 3):
        found = session.run(x, {images: np.ones((rows, 16, 16, 64))})
        assert (found == 64 * 128 * 192).all()
    assert len(set().union(*built)) == 1


@pytest.mark.parametrize(("stride", "taps"), [(1, 3), (2, 3)])
def test_a_shared_convolution_is_exact_at_each_size(stride, taps, monkeypatch):
    cases = stages_of_a_network(np.random.default_rng(0), (117, 125), stride, taps)
    written = Functions._written
    monkeypatch.setattr(Functions, "_written", lambda self, x, sizes_vary: written(self, x, True))
    check(fresh_backend(), cases)


def scaled(factor, width=20_000):
    return case(node(each.multiply, given(np.ones(width, "f")), scalar(factor)))


@pytest.fixture
def written():
    """The kernels that have been generated, and the generator that notes them."""
    kernels = []

    def noting(kernel, target):
        kernels.append(kernel)
        return generate(kernel, target)

    return kernels, noting


def test_kernels_that_differ_in_constants_are_written_once(written):
    kernels, noting = written
    cases = [scaled(factor) for factor in (2, 3, -0.5)]
    Functions(WIDE, noting).for_plan([x.kernel for x in cases])
    assert len(kernels) == 1
    assert [x[0][0] for x in run(fresh_backend(), cases)] == [2, 3, -0.5]


def test_source_is_found_by_its_kernel_target_and_switches(written, stored_results, monkeypatch):
    kernels, noting = written

    def stages(factor=0.12345, width=20_000, target=WIDE):
        return Functions(target, noting).for_plan([scaled(factor, width).kernel])

    assert stages() == stages() != stages(factor=3)
    assert len(kernels) == 1
    (file,) = stored_results.glob("generated/programs/*")
    assert np.float32(0.12345).tobytes() not in file.read_bytes()
    stages(width=20_001)
    stages(target=Target("gpu"))
    monkeypatch.setenv("DATAFLOW_DISABLE", "own_math")
    stages()
    assert len(kernels) == 4
    monkeypatch.setenv("DATAFLOW_DISABLE", "")
    file.write_bytes(file.read_bytes()[:-1])
    assert stages() == stages()
    assert len(kernels) == 5


def test_like_devices_each_write_a_part(stored_results, monkeypatch):
    monkeypatch.setattr(stored_source, "_KERNELS_A_FILE", 2)
    kernels = [scaled(1, width).kernel for width in range(20_000, 20_004)]
    both, writers, found = threading.Barrier(2, timeout=60), [], []

    def together(kernel, target):
        writers.append(threading.get_ident())
        both.wait()
        return generate(kernel, target)

    def device():
        found.append(Functions(WIDE, together).for_plan(kernels))

    threads = [threading.Thread(target=device) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(writers), len(set(writers))) == (len(kernels), 2)
    assert found[0] == found[1]
