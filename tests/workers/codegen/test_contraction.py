"""Products and convolutions against NumPy. Each kernel takes a while to compile on a real driver,
so those cases are chosen to reach each path, and Oclgrind takes the many random ones."""

import numpy as np
import pytest

from dataflow.primitives.convolution import ConvFilterGrad
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape
from dataflow.primitives.window import Window
from placement.targets import winograd
from tests.workers.codegen.contractions import (
    FLIPS,
    alternating,
    convolutions,
    fused,
    heads,
    plain,
    pooled_convolutions,
    product,
    random_convolutions,
    random_image_cases,
    random_product,
    small,
)
from tests.workers.codegen.harness import (
    SCHEDULES,
    backend,
    case,
    check,
    given,
    node,
    oclgrind_report,
    run,
)
from workers.backends.opencl import OpenCLBackend
from workers.codegen.contraction import writer
from workers.codegen.cpu import sparse
from workers.codegen.functions import Functions
from workers.codegen.generate import generate

SAME = Window((1, 1), "SAME")
ODD = Window((2, 3), ((1, 4), (3, 0)), (1, 2))


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_ragged_products_of_several_blocks(schedule, rng):
    results = [product(rng, 131, 530, 301, flips, (2,)) for flips in FLIPS[1:3]]
    results += [product(rng, 1100, 520, 260), product(rng, 3, 21, 10, FLIPS[3])]
    check(backend(schedule, compute_units=3), alternating(rng, results))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_products_read_and_write_interleaved_rows(schedule, rng):
    results = [
        heads(rng, 13, 9, 21, FLIPS[1], (-3, -4, -2)),
        heads(rng, 9, 20, 8, FLIPS[2], (-3, -2, -3)),
    ]
    check(backend(schedule, compute_units=3), alternating(rng, results))


def test_narrow_products_read_a_transposed_operand_in_place(rng):
    results = [product(rng, 97, 901, 24, (True, False)), product(rng, 13, 130, 7, (True, True))]
    check(backend("cpu", compute_units=3), alternating(rng, results))


def test_one_row_times_a_large_matrix_is_summed_in_parts(rng):
    results = [product(rng, 1, 601, 903), product(rng, 1, 577, 576, FLIPS[2])]
    check(backend("cpu", compute_units=3), alternating(rng, results))


def test_products_that_skip_zeros(rng, monkeypatch):
    monkeypatch.setattr(sparse, "MOST_LISTED", 100_000)
    results = [
        product(rng, 523, 301, 203, FLIPS[1], sparse=0),
        product(rng, 139, 263, 301, FLIPS[2], sparse=1),
        product(rng, 290, 133, 219, FLIPS[2], dtype=np.float64, sparse=0),
        product(rng, 133, 210, 307, FLIPS[1], sparse=1),
    ]
    cases = alternating(rng, results)
    assert all("cpu_sparse_product" in backend("cpu").source(each.kernel) for each in cases)
    check(backend("cpu", compute_units=3), cases)


def test_a_skipped_zero_times_infinity_is_still_nan(rng):
    result = product(rng, 523, 301, 203, FLIPS[1], sparse=0)
    a, b = (x.primitive.array for x in result.inputs)
    b[7, 5], b[202, 300], a[3, 100] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        check(backend("cpu", compute_units=3), [plain(result)])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_function_for_any_sizes_gives_the_same_bits(schedule, rng, monkeypatch):
    def real(*shape):
        return given(rng.standard_normal(shape, np.float32))

    shapes = [(50, 700, 27), (3, 2500, 10), (1, 300, 77)]
    cases = [case(node(MatMul(), real(m, k), real(k, n))) for m, k, n in shapes]
    cases.append(case(node(MatMul(transpose_a=True), real(2500, 50), real(2500, 24))))
    target, results = backend(schedule, compute_units=3).target, []
    written = Functions._written
    for vary in (False, True):
        monkeypatch.setattr(
            Functions, "_written", lambda self, x, _, vary=vary: written(self, x, vary)
        )
        results.append(run(OpenCLBackend(backend(schedule).device, target=target), cases))
    np.testing.assert_equal(*results)


def test_a_matrix_times_a_vector(rng):
    results = [
        product(rng, 1, 301, 2077),
        product(rng, 1, 2301, 19, FLIPS[1], (2,)),
        product(rng, 1501, 37, 1),
        product(rng, 13, 70_001, 1, FLIPS[2]),
    ]
    check(backend("cpu", compute_units=3), alternating(rng, results))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_doubles_keep_their_precision_and_integers_wrap(schedule, rng):
    a, b = given(rng.random((9, 50))), given(rng.random((13, 50)))
    cases = [case(node(MatMul(False, True), a, b), rtol=1e-14, atol=0)]
    cases.append(fused(rng, product(rng, 9, 21, 19, dtype=np.int8)))
    cases.append(plain(product(rng, 5, 3000, 6, FLIPS[2], dtype=np.int64)))
    check(backend(schedule, compute_units=3), cases)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_convolutions_and_their_gradients(schedule, rng):
    results = convolutions(rng, (9, 13, 14, 3), (3, 3, 3, 20), SAME)
    results += convolutions(rng, (3, 11, 12, 8), (3, 2, 8, 5), ODD, np.float64)
    check(backend(schedule, compute_units=3), alternating(rng, results))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_grouped_and_depthwise_convolutions(schedule, rng):
    results = convolutions(rng, (3, 7, 6, 15), (3, 2, 5, 57), SAME)
    results += convolutions(rng, (9, 13, 14, 43), (3, 3, 1, 43), SAME)
    results += convolutions(rng, (2, 9, 12, 6), (2, 5, 1, 18), ODD)
    check(backend(schedule, compute_units=3), alternating(rng, results))


def test_depthwise_convolutions_in_strips(rng):
    window = Window((3, 2), ((5, 0), (3, 9)), (2, 1))
    results = convolutions(rng, (3, 41, 70, 70), (2, 13, 1, 70), window)
    results += convolutions(rng, (2, 3, 5, 7), (7, 7, 1, 7), SAME, np.float64)
    cases, device = alternating(rng, results), backend("cpu", compute_units=3)
    assert all("cpu_depthwise" in generate(x.kernel, device.target)[0].label for x in cases)
    check(device, cases)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_convolutions_with_a_max_pool(schedule, rng):
    cases = pooled_convolutions(rng, (5, 19, 15, 43), (3, 3, 43, 75), SAME, "SAME")
    cases += pooled_convolutions(rng, (3, 14, 10, 3), (4, 2, 3, 9), Window(), dtype=np.float64)
    # Only a CPU is given these, though it may be told to act as a GPU.
    acting = OpenCLBackend(backend("cpu").device, schedule=schedule)
    check(backend("cpu", compute_units=3) if schedule == "cpu" else acting, cases)


def test_a_pixel_that_lost_its_window_times_infinity_is_still_nan(rng):
    cases = pooled_convolutions(rng, (5, 19, 15, 43), (3, 3, 43, 75), SAME, "SAME")[1:]
    cases[0].arrays[1][0, 0, 5, 70], cases[1].arrays[0][4, 3, 3, 42] = np.inf, np.inf
    with np.errstate(invalid="ignore"):
        check(backend("cpu", compute_units=3), cases)


def test_winograd_is_exact_on_whole_numbers(rng):
    results = convolutions(rng, (4, 9, 8, 71), (3, 3, 71, 77), Window(padding=((2, 0), (0, 3))))
    cases = alternating(rng, results)
    assert all("cpu_winograd" in backend("cpu").source(each.kernel) for each in cases)
    check(backend("cpu", compute_units=3), cases)


def test_convolutions_into_very_few_channels(rng):
    results = [convolutions(rng, (2, 11, 19, 3), (5, 5, 3, 21), Window((2, 2), "SAME"))[1]]
    results.append(convolutions(rng, (2, 6, 25, 16), (2, 3, 16, 1), Window((1, 2)))[0])
    cases = alternating(rng, results)
    assert all("cpu_narrow" in backend("cpu").source(each.kernel) for each in cases)
    check(backend("cpu", compute_units=3), cases)


def test_filters_larger_than_the_caches(rng):
    results = convolutions(rng, (2, 5, 4, 470), (3, 3, 470, 150), SAME)
    check(backend("cpu", compute_units=3), alternating(rng, results))


@pytest.mark.parametrize("width", [4, 8, 16])
def test_each_vector_width(width, rng):
    results = [product(rng, 23, 39, 4 * width + 5, FLIPS[3])]
    results += convolutions(rng, (2, 7, 6, 3 * width), (2, 3, 3 * width, 4 * width - 1), SAME)
    check(backend("cpu", vector_width=width), alternating(rng, results))


def test_a_small_gpu(rng):
    results = [product(rng, 70, 33, 68), product(rng, 21, 9, 35, FLIPS[3], dtype=np.float64)]
    check(backend("gpu", max_work_group_size=32, local_memory=4096), alternating(rng, results))


def test_the_wide_indices_of_huge_tensors(rng, monkeypatch):
    monkeypatch.setattr(writer, "index_type", lambda kernel, target: np.int64)
    results = [product(rng, 5, 1100, 7), *convolutions(rng, (2, 6, 5, 4), (2, 3, 4, 8), ODD)]
    check(backend("gpu", compute_units=5), alternating(rng, results))


def test_an_operand_may_be_reshaped_or_used_twice(rng):
    flat = node(Reshape((6, 20)), small(rng, (6, 4, 5)))
    check(backend("cpu"), [plain(node(MatMul(False, True), flat, flat))])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_long_sum_stays_accurate(schedule):
    """One running float32 sum of these terms would be off by several per cent."""
    terms = 1 << 22
    x = np.full((terms, 2), 0.1, np.float32)
    images = given(x.reshape(4, 1024, 1024, 2))
    results = (
        node(MatMul(True, False), given(x), given(x)),
        node(ConvFilterGrad(Window(), (1, 1)), images, images),
    )
    for (total,) in run(backend(schedule, max_work_group_size=4), [case(x) for x in results]):
        np.testing.assert_allclose(total, terms * float(x[0, 0]) ** 2, rtol=1e-5)


def random_cases(rng, products, windows):
    results = [random_product(rng) for _ in range(products)]
    results += [x for _ in range(windows) for x in random_convolutions(rng)]
    return alternating(rng, results)


def gpu_kernels():
    rng = np.random.default_rng(1)
    cases = random_cases(rng, 10, 4)
    cases.append(plain(convolutions(rng, (1, 2, 2, 260), (2, 2, 260, 4), Window())[0]))
    cases.append(fused(rng, product(rng, 4, 1100, 8, FLIPS[2])))
    check(backend("gpu", compute_units=1), cases, fenced=False)
    largest = backend("gpu", rates=(("product_nn", "128x128x8/256", 1.0),))
    check(largest, [plain(product(rng, 129, 9, 124))], fenced=False)


def cpu_kernels():
    rng = np.random.default_rng(2)
    for width in (4, 8, 16):
        check(backend("cpu", vector_width=width), random_cases(rng, 6, 1), fenced=False)
    winograd._FEWEST_SQUARES = sparse._FEWEST_MULTIPLIES = 0
    cases = [fused(rng, product(rng, 35, 65, 37, FLIPS[1 + n], sparse=n)) for n in (0, 1)]
    cases += alternating(rng, convolutions(rng, (1, 5, 4, 13), (3, 3, 13, 14), SAME))
    cases += pooled_convolutions(rng, (1, 5, 3, 9), (2, 3, 9, 11), SAME, "SAME")
    # Every other column of this gradient meets no tap.
    cases += map(
        plain, convolutions(rng, (1, 3, 16, 5), (1, 2, 5, 8), Window((1, 2), "SAME", (1, 2)))
    )
    check(backend("cpu", vector_width=4), cases + random_image_cases(rng), fenced=False)


@pytest.mark.parametrize("kernels", ["gpu_kernels", "cpu_kernels"])
def test_oclgrind_finds_no_race_or_overrun(kernels):
    assert oclgrind_report("tests.workers.codegen.test_contraction", kernels) == ""
