from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.primitives.matmul import MatMul
from placement.fusion.kernel import Instruction, Kernel
from tests.workers.codegen.harness import backend, case, cpu_device, given, node, run
from workers.backends import search, tuning
from workers.backends.gpu import backend_for
from workers.cli import main, tune
from workers.codegen.gpu import tiles
from workers.codegen.gpu.tiles import Extent, Method, choose_splits, ranked_tiles
from workers.codegen.products import generate
from workers.codegen.source import Target

GPU = Target("gpu", 1, 80, 1024, 48 << 10)
VERSION_1 = Path(__file__).with_name("tuning_v1.json").read_text()
LARGE, SMALL = "128x128x8/256", "32x32x16/64"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)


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
    assert list(search.search(cpu_device(), ("product_tn",), 0)) == [()]


def stored(text):
    path = tuning.save(cpu_device(), ())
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
