from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dataflow as df
from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.primitives.matmul import MatMul
from placement.fusion.kernel import Instruction, Kernel
from tests.workers.codegen.harness import backend, case, cpu_device, given, node, run
from workers.backends import autotuning, search, tuning
from workers.backends.gpu import backend_for
from workers.cli import main, tune
from workers.codegen.functions import Functions
from workers.codegen.gpu import tiles
from workers.codegen.gpu.tiles import Extent, Method, choose_splits, ranked_tiles
from workers.codegen.products import generate
from workers.codegen.source import Target
from workers.driver import launch

GPU = Target("gpu", 1, 80, 1024, 48 << 10)
VERSION_1 = Path(__file__).with_name("tuning_v1.json").read_text()
LARGE, SMALL = "128x128x8/256", "32x32x16/64"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    # A worker keeps its backends, and each learnt as it opened whether to tune.
    monkeypatch.setattr(launch, "_local_worker", launch._local_worker.__wrapped__)


def chosen(*sizes, target=GPU):
    extent = Extent(*sizes)
    splits = choose_splits(target, Method(), extent, lambda wanted: wanted)
    return ranked_tiles(target, Method(), "product_nn", extent, splits)[0], splits


def test_the_estimates_suit_the_shape():
    large, splits = chosen(1, 4096, 4096, 4096)
    assert (large.height, large.width, large.sums, splits) == (128, 128, 64, 1)
    assert chosen(1, 100_000, 512, 10)[0].width == chosen(1, 8, 512, 100_000)[0].height == 16
    assert chosen(1, 256, 256, 256)[0].groups(256, 256) >= 32
    tall, splits = chosen(1, 288, 200_000, 64)
    assert tall.groups(288, 64) * splits >= GPU.compute_units


def test_every_tile_is_loaded_in_equal_shares():
    for tile in (*tiles.TILES, *tiles.MATRIX_TILES):
        assert tile.height * tile.depth % tile.items == tile.width * tile.depth % tile.items == 0
        assert tiles.SPLIT_STEP % tile.depth == tile.depth % 8 == 0


def test_measured_rates_choose_the_tile_and_change_no_bit():
    a, b = (
        given(np.random.default_rng(0).random(shape, np.float32))
        for shape in ((9, 9001), (9001, 12))
    )
    product, sizes, results = case(node(MatMul(), a, b)), [], []
    for name in (LARGE, SMALL):
        tuned = backend("gpu", compute_units=4, rates=(("product_nn", name, 1.0),))
        sizes.append(generate(product.kernel, tuned.target)[0].local_size)
        results.append(run(tuned, [product]))
    assert sizes == [(256,), (64,)]
    np.testing.assert_equal(*results)


def test_the_command_measures_saves_and_forgets(monkeypatch, capsys):
    monkeypatch.setattr(tune, "_gpus", lambda: [cpu_device()])
    monkeypatch.setattr(search, "_GROUPS_A_UNIT", 1)
    monkeypatch.setattr(tiles, "TILES", tiles.TILES[-2:])
    assert main(["tune", "--seconds", "0"]) == 0
    assert "product_nn" in capsys.readouterr().out
    rates = backend_for(cpu_device(), "gpu").target.rates
    assert [rate[:2] for rate in rates] == [("product_nn", x.name) for x in tiles.TILES]
    monkeypatch.setenv("DATAFLOW_DISABLE", "tuning")
    assert backend_for(cpu_device(), "gpu").target.rates == ()
    assert main(["tune", "--forget"]) == 0 and tuning.load(cpu_device()) == ()


@pytest.mark.parametrize("kind", search.KINDS)
def test_each_problem_of_the_search_is_of_its_kind_and_fills_the_device(kind):
    primitive, *shapes = search._problem(kind, search._GROUPS_A_UNIT * GPU.compute_units)
    types = tuple(TensorType(dtypes.float32, shape) for shape in shapes)
    kernel = Kernel(types, (Instruction(primitive, (0, 1), primitive.infer(*types)),), (2,))
    for name, items in ((LARGE, 256), (SMALL, 64)):
        (stage,) = generate(kernel, replace(GPU, rates=((kind, name, 1.0),)))
        assert stage.local_size == (items,)
        assert stage.global_size[0] >= 8 * GPU.compute_units * items


def test_a_tile_that_gives_a_wrong_result_has_no_rate(monkeypatch):
    def skipping(kernel, target):
        return tuple(replace(stage, body="return;") for stage in generate(kernel, target))

    monkeypatch.setattr("workers.backends.opencl.generate", skipping)
    monkeypatch.setattr(tiles, "TILES", tiles.TILES[-1:])
    assert list(search.search(cpu_device(), backend("gpu").target, ("product_tn",), 0)) == [()]


def test_a_matrix_instruction_is_measured_on_half_floats():
    target = backend("gpu", features=("amd_mfma",)).target
    assert search.kinds_of(target)[:2] == ("product_nn", "product_nn_half")
    assert search.kinds_of(GPU) == search.KINDS
    tile = search.candidates(target, "product_tn_half")[-1]
    assert search.measurer(cpu_device(), target, "product_tn_half", 1)(tile.name) > 0


def test_a_session_tunes_its_dominant_kind_once_unless_it_is_deterministic(
    simulated_gpus, local_session, monkeypatch
):
    simulated_gpus(1)
    timed = []

    def measurer(device, target, kind, tiles):
        """The first tile is wrong, and the last is much the fastest."""
        return lambda name: timed.append((kind, name)) or (np.nan, 1, 99)[len(timed) - 1]

    monkeypatch.setattr(search, "measurer", measurer)
    monkeypatch.setattr(autotuning, "is_worth_tuning", lambda device: True)
    monkeypatch.setattr(autotuning, "_FLOPS", 1e6)
    a, ranked, used = np.random.default_rng(0).random((128, 128), "f"), tiles.ranked_tiles, {}

    def noted(target, method, kind, *others):
        used[kind] = (found := ranked(target, method, kind, *others))[0].name
        return found

    def results(**options):
        with df.Graph().as_default(), local_session(devices=["GPU:0"], **options) as sess:
            x = df.placeholder("float32", a.shape)
            return sess.run([x @ x, df.matmul(x[:4], x, transpose_b=True)], {x: a})

    monkeypatch.setattr(tiles, "ranked_tiles", noted)
    untuned = results(deterministic=True)
    assert not timed
    np.testing.assert_equal([results(), results()], [untuned] * 2)
    assert [kind for kind, _ in timed] == ["product_nn"] * 3 and used["product_nn"] == timed[2][1]
    rates = {name for _, name, _ in tuning.load(cpu_device())}
    assert timed[0][1] not in rates and len(rates) > 3


def test_a_program_with_symbolic_sizes_is_tuned_at_those_of_its_run(
    simulated_gpus, local_session, monkeypatch
):
    simulated_gpus(1)
    kinds = []
    monkeypatch.setattr(search, "measurer", lambda *x: kinds.append(x[2]) or (lambda name: 1.0))
    monkeypatch.setattr(autotuning, "is_worth_tuning", lambda device: True)
    monkeypatch.setattr(autotuning, "_FLOPS", 1e5)
    with df.Graph().as_default(), local_session(devices=["GPU:0"]) as sess:
        x = df.placeholder("float32", (None, 8))
        product = x @ df.constant(np.eye(8, dtype="f"))
        for rows in (3, 5, 7, 40001):
            assert not kinds
            a = np.random.default_rng(rows).random((rows, 8), "f")
            np.testing.assert_array_equal(sess.run(product, {x: a}), a)
    assert kinds == ["product_nn"]


def test_a_kind_that_there_was_no_time_for_keeps_its_estimates_for_good(monkeypatch):
    kernel = case(node(MatMul(), *[given(np.empty((4096, 4096), "f"))] * 2)).kernel
    program = cpu_device(), GPU, [kernel], Functions(GPU, generate).for_plan([kernel])
    monkeypatch.setattr(search, "measurer", None)
    for seconds in (0, 100):
        monkeypatch.setattr(autotuning, "_SECONDS", seconds)
        assert autotuning.tuned(*program) == GPU
    assert list(tuning.tried(cpu_device())) == ["product_nn"]


def test_tiles_that_gave_wrong_results_go_unused_even_if_none_was_right(monkeypatch):
    kernel, wrong = case(node(MatMul(), *[given(np.empty((4096, 4096), "f"))] * 2)).kernel, []
    monkeypatch.setattr(search, "measurer", lambda *_: lambda name: wrong.append(name) or np.nan)
    stages = Functions(GPU, generate).for_plan([kernel])
    target = autotuning.tuned(cpu_device(), GPU, [kernel], stages)
    assert wrong and set(wrong).isdisjoint(generate(kernel, target)[0].tiles)


def stored(text):
    path = tuning.add(cpu_device(), ())
    path.write_text(text)
    return tuning.load(cpu_device())


def test_a_file_of_version_1_opens():
    rates = stored(VERSION_1)
    assert rates[:2] == (("product_nn", LARGE, 9000.5), ("product_nn", SMALL, 90000.0))
    assert chosen(1, 4096, 4096, 4096, target=replace(GPU, rates=rates))[0].name == SMALL


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ("9000.5", "0", "damaged"),
        ("9000.5", '"9000"', "damaged"),
        ("9000.5", "9" * 400, "damaged"),
        ("9000.5", "[" * 5000, "limit|damaged"),
        ('"rates"', '"other"', "damaged"),
        ("}", "", "damaged"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_used_is_named_and_passed_over(old, new, cause):
    with pytest.warns(UserWarning, match=rf"(?s)\.json .*({cause}).*dataflow tune"):
        assert stored(VERSION_1.replace(old, new)) == ()
