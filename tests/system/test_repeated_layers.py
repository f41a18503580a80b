"""Equal layers are planned once, and give what they give when each is planned."""

import json
from random import Random

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from dataflow.lowering.segment import BoundaryPolicy
from dataflow.lowering.segment_cache import SegmentCache
from placement.placer.recompute import recomputations
from placement.schedule.program import Launch
from placement.targets.specialise import legalise
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import cpus

NUMPY = df.LogicalDevice("CPU", driver="numpy")
ROWS, WIDTH, DEPTH = 6, 8, 11
WAYS = {
    "one device": lambda: {"devices": [NUMPY]},
    "placed": lambda: {"devices": [NUMPY] * 2},
    "mirrored": lambda: {"devices": [NUMPY] * 2, "strategy": df.distribute.MirroredStrategy()},
}
OTHER_STRATEGIES = {
    "in micro-batches": lambda: df.distribute.MirroredStrategy(shares=[1, 2], microbatches=2),
    "sharded": lambda: df.distribute.MirroredStrategy(shard_optimizer=True),
    "fully sharded": df.distribute.ShardedStrategy,
    "on a mesh": lambda: df.distribute.ShardedStrategy(tensor_parallel=2),
    "pipelined": df.distribute.PipelineStrategy,
    "servers": df.distribute.ParameterServerStrategy,
    "auto": df.distribute.AutoStrategy,
}
pytestmark = pytest.mark.filterwarnings("ignore:This step is predicted")


class Model:
    """Each layer is these parts in turn. A part is a method, which is given the layer's number."""

    def __init__(self, parts, depth=DEPTH, ending="adam", width=WIDTH):
        df.set_random_seed(0)
        self.random, self.width = np.random.default_rng(0), width
        self.feeds, self.fetches, self.terms, self.shared = {}, [], [], {}
        self.first = x = self.fed()
        for layer in range(depth):
            with df.name_scope(f"layer{layer}"):
                for part in parts:
                    x = getattr(self, part)(x, layer)
        self.loss = df.add_n([df.reduce_mean(df.square(x - self.first)), *self.terms])
        self.fetches += [self.loss, getattr(self, ending)()]

    def array(self, *shape):
        return np.float32(self.random.normal(size=shape) / shape[0] ** 0.5)

    def weights(self, *shape):
        return df.Variable(self.array(*shape))

    def fed(self):
        x = df.placeholder(df.float32, [None, self.width])
        self.feeds[x] = self.array(ROWS, self.width)
        return x

    def once(self, name, make):
        if name not in self.shared:
            with df.name_scope(None):
                self.shared[name] = make()
        return self.shared[name]

    def dense(self, x, layer):
        return df.tanh(x @ self.weights(self.width, self.width) + self.weights(self.width))

    def residual(self, x, layer):
        wide = df.nn.relu(x @ self.weights(self.width, 2 * self.width))
        return x + wide @ self.weights(2 * self.width, self.width) / 4

    def layer_norm(self, x, layer):
        return df.layers.LayerNormalization()(x)

    def batch_norm(self, x, layer):
        return df.layers.BatchNormalization()(x, training=True)

    def attention(self, x, layer):
        split = [-1, 2, self.width // 4, 2]
        q, k = (df.reshape(x @ self.weights(self.width, self.width), split) for _ in range(2))
        return x + df.reshape(df.nn.dot_product_attention(q, k, k), df.shape(x))

    def convolution(self, x, layer):
        images = df.transpose(df.reshape(x, [-1, 2, 2, self.width // 4]), [0, 2, 3, 1])
        images = df.nn.conv2d(images, self.weights(3, 3, 2, 2), 1, "SAME")
        return df.reshape(df.sin(df.transpose(images, [0, 3, 1, 2])), [-1, self.width])

    def dropout(self, x, layer):
        return df.nn.dropout(x, rate=0.1)

    def tied(self, x, layer):
        return df.sin(x @ self.once("tied", lambda: self.weights(self.width, self.width)))

    def frozen(self, x, layer):
        return df.sin(x @ self.array(self.width, self.width))

    def skip(self, x, layer):
        return x + df.cos(self.first) / 4

    def own_feed(self, x, layer):
        return x + self.fed()

    def own_fetch(self, x, layer):
        self.fetches.append(x)
        return x

    def penalty(self, x, layer):
        self.terms.append(df.reduce_mean(x * x) / 100)
        return x

    def lookup(self, x, layer):
        rows = self.once("rows", lambda: df.cast(self.first[:, 0] > 0, df.int32))
        return x + df.gather(self.weights(2, self.width), rows)

    def cache(self, x, layer):
        """Its scatter is read in the same run, and so is made before the commit."""
        table = df.Variable(self.array(4, self.width), trainable=False)
        return x + df.reduce_mean(df.scatter_update(table, [1], df.stop_gradient(x[:1])), 0)

    def sliced(self, x, layer):
        return df.concat([x[:, 3:], x[:, :3] * self.weights(3)], 1)

    # Each of these is the same in the first layers and the last, and not in one between.

    def scale(self, x, layer):
        return x * (0.5 if layer == 4 else 1.0)

    def compared(self, x, layer):
        return x * df.cast(df.constant(abs(layer - 4) + 1) > 1, df.float32) + self.first

    def counter(self, x, layer):
        self.shared["count"] = self.once("count", lambda: df.constant(0)) + 1
        return x * df.where(df.equal(self.shared["count"], 6), 0.5, 1.0)

    def rotation(self, x, layer):
        """Three in a row cancel."""
        cube = self.once("cube", lambda: df.reshape(self.first[0, :8], [2, 2, 2]))
        self.shared["cube"] = df.transpose(cube, [1, 2, 0])
        self.terms[:] = [self.shared["cube"][0, 0, 1]]
        return x

    def odd_one(self, x, layer):
        return df.cos(x) if layer == 4 else df.sin(x)

    def tally(self, x, layer):
        return x + self.once("tally", lambda: df.Variable(0.0, False)).assign_add(0.125)

    def long_skip(self, x, layer):
        seen = self.once("seen", lambda: [self.first] * 3)
        seen.append(x)
        return x + seen[-4] / 2

    def inference(self):
        return df.no_op()

    def adam(self):
        return df.train.AdamOptimizer(1e-2, epsilon=1e-3).minimize(self.loss)

    def colocated(self):
        return df.train.MomentumOptimizer(0.1, 0.9).minimize(
            self.loss, colocate_gradients_with_ops=True
        )

    def clipped(self):
        weights = df.trainable_variables()
        clipped, _ = df.clip_by_global_norm(df.gradients(self.loss, weights), 0.5)
        return df.train.AdagradOptimizer(0.1).apply_gradients(zip(clipped, weights, strict=True))

    def stacked_norms(self):
        """As PyTorch clips."""
        weights = df.trainable_variables()
        grads = [df.convert_to_tensor(x) for x in df.gradients(self.loss, weights)]
        norms = df.stack([df.norm(x) for x in grads])
        self.fetches.append(norms)
        rate = 0.1 / (1 + df.norm(norms))
        return df.group([w.assign_sub(rate * x) for w, x in zip(weights, grads, strict=True)])

    def averaged(self):
        with df.control_dependencies([self.adam()]):
            return df.train.ExponentialMovingAverage(0.5).apply(df.trainable_variables())


def short_plans(local_session, monkeypatch, options, *arguments, **named):
    """Compares two steps and every variable with the switch off. Gives both plans."""
    found, plans = [], []
    with df.Graph().as_default() as graph:
        model = Model(*arguments, **named)
        for switch in ("", "repeated_layers"):
            monkeypatch.setenv("DATAFLOW_DISABLE", switch)
            session = local_session(**options(), deterministic=True)
            plans.append(session.plan(model.fetches, model.feeds))
            steps = [session.run(model.fetches, model.feeds)[:-1] for _ in range(2)]
            variables = session._read_variables(list(graph._variables))
            found.append([*steps[0], *steps[1], *variables.values()])
            session.close()
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-4)
    return plans


def is_short(plan):
    return plan._decided.computation.repetition is not None


REGULAR = [
    (["dense"], "adam"),
    (["attention", "layer_norm", "residual", "dropout"], "adam"),
    (["convolution", "batch_norm", "skip"], "adam"),
    (["dense", "lookup"], "clipped"),
    (["residual", "layer_norm"], "stacked_norms"),
    (["frozen", "cache", "own_feed", "layer_norm", "own_fetch"], "inference"),
    (["tied", "sliced"], "averaged"),
    (["dense", "scale", "compared"], "adam"),
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("parts", "ending"), REGULAR, ids=lambda x: "-".join(np.ravel(x)))
def test_two_layers_stand_for_all(local_session, monkeypatch, way, parts, ending):
    short, whole = short_plans(local_session, monkeypatch, WAYS[way], parts, ending=ending)
    assert is_short(short)
    assert not is_short(whole)
    ours, theirs = (json.loads(plan.to_json())["ops"] for plan in (short, whole))
    for key in ("kind", "type", "source", "forward"):
        assert {op["name"]: op[key] for op in ours} == {op["name"]: op[key] for op in theirs}


@pytest.mark.parametrize("part", ["counter", "rotation", "odd_one", "tally", "long_skip"])
@pytest.mark.parametrize("depth", [11, 12])
def test_layers_that_only_look_equal_keep_their_values(local_session, monkeypatch, part, depth):
    short_plans(local_session, monkeypatch, WAYS["one device"], ["dense", part], depth)


@pytest.mark.parametrize("strategy", OTHER_STRATEGIES.values(), ids=OTHER_STRATEGIES)
def test_every_strategy_takes_equal_layers(local_session, monkeypatch, strategy):
    def options():
        return {"devices": [NUMPY] * 2, "strategy": strategy()}

    short_plans(local_session, monkeypatch, options, ["dense", "own_fetch"], ending="stacked_norms")


@pytest.mark.parametrize("seed", range(12))
def test_random_layers(local_session, monkeypatch, seed):
    random = Random(seed)
    parts = sorted({part for parts, _ in REGULAR for part in parts} | {"penalty"})
    parts = random.sample(["dense", *random.sample(parts, 3)], 4)
    ending = random.choice(["colocated", *(ending for _, ending in REGULAR)])
    way = random.choice(list(WAYS.values()))
    short_plans(local_session, monkeypatch, way, parts, random.randint(8, 12), ending)


def test_on_one_device_the_plan_is_the_same(local_session, monkeypatch):
    parts = ["attention", "layer_norm", "residual"]
    short, whole = short_plans(local_session, monkeypatch, WAYS["one device"], parts)
    assert short._schedule.programs[0].steps == whole._schedule.programs[0].steps
    ours, theirs = (json.loads(plan.to_json()) for plan in (short, whole))
    for described in (ours, theirs):
        described["ops"].sort(key=lambda op: op["name"])
    assert ours == theirs


@pytest.mark.parametrize("way", WAYS)
def test_depth_adds_nothing_to_plan_or_to_generate(local_session, way):
    counts = set()
    for depth in (11, 24):
        with df.Graph().as_default():
            model = Model(["residual", "layer_norm"], depth)
            plan = local_session(**WAYS[way](), deterministic=True).plan(model.fetches, model.feeds)
        steps = (step for program in plan._schedule.programs for step in program.steps)
        kernels = {id(step.kernel) for step in steps if isinstance(step, Launch)}
        counts.add(
            (len(plan._decided.computation.nodes), len(plan._decided.placed.nodes), len(kernels))
        )
    assert len(counts) == 1


def test_large_gradients_are_relayed_in_every_layer(local_session, monkeypatch):
    monkeypatch.setattr("workers.devices.cores.usable", lambda: (0, 1))
    short, whole = short_plans(local_session, monkeypatch, WAYS["mirrored"], ["dense"], width=256)
    ours, theirs = (sum(x.reuses is not None for x in y._schedule.edges) for y in (short, whole))
    assert is_short(short)
    assert ours >= theirs - 1 > DEPTH // 2


@pytest.mark.filterwarnings("ignore:The step would not fit")
@pytest.mark.usefixtures("stored_results")
@pytest.mark.long
def test_equal_layers_are_recomputed_alike(local_session, monkeypatch):
    model = Model(["attention", "layer_norm", "residual"])
    feeds, oracle = {model.first: model.array(256, WIDTH)}, Oracle()
    expected = [oracle.run(model.fetches, feeds)[0] for _ in range(2)]
    devices = [df.LogicalDevice("CPU", driver="numpy", memory_limit=250_000)] * 2
    for _ in range(2):
        strategy = df.distribute.ShardedStrategy()
        session = local_session(devices=devices, strategy=strategy, deterministic=True)
        losses = [session.run(model.fetches, feeds)[0] for _ in range(2)]
        np.testing.assert_allclose(losses, expected, rtol=1e-4)
        plan = session.plan(model.fetches, feeds)
        assert is_short(plan)
        assert {f"layer{n}/MatMul" for n in range(2, DEPTH - 2)} <= plan._decided.recomputed
        # The second plan comes from the disk.
        monkeypatch.setattr("placement.placer.place.recomputations", None)


def test_a_large_run_skips_the_recomputations_that_save_too_little(monkeypatch):
    model, graph = Model(["attention", "layer_norm", "residual"]), df.get_default_graph()
    request = Request(graph, model.fetches, {model.first: model.array(256, WIDTH)})
    cache = SegmentCache(graph, BoundaryPolicy(on_workers=True, shortens=True))
    short = legalise(request.start(cache).segment.computation).on_devices(lambda _: 0)
    ways = [x.ops for x in recomputations(short, cpus(1), {0: 250_000})]
    assert all(f"layer{n}/MatMul" in ways[-1] for n in range(2, DEPTH - 2))
    monkeypatch.setattr("placement.placer.recompute._MOST_NODES_TO_TRY_ALL", 0)
    hopeful = [x.ops for x in recomputations(short, cpus(1), {0: 250_000})]
    assert 1 < len(hopeful) < len(ways) and hopeful == ways[-len(hopeful) :]


def test_layers_that_fit_no_one_device_are_divided(local_session, monkeypatch):
    def options():
        return {"devices": [df.LogicalDevice("CPU", driver="numpy", memory_limit=500_000)] * 2}

    short, _ = short_plans(local_session, monkeypatch, options, ["dense"], width=64)
    assert len({short.device_of(f"layer{n}/Variable") for n in range(1, DEPTH - 1)}) == 2


@pytest.mark.parametrize("way", WAYS)
def test_each_layer_answers_for_itself(local_session, way):
    lines = [f"x = layer(x, {n}) + df.gather(table(), rows[{n}])" for n in range(DEPTH)]
    model, rows = Model([], ending="inference"), [df.placeholder(df.int32, [1]) for _ in lines]
    names = {"df": df, "x": model.first, "rows": rows, "layer": model.residual}
    names["table"] = lambda: model.weights(2, WIDTH)
    exec(compile("\n".join(lines), "deep.py", "exec"), names)
    step = names["x"], df.train.AdamOptimizer().minimize(df.reduce_sum(names["x"]))
    session, feeds = local_session(**WAYS[way]()), model.feeds | {x: [0] for x in rows}
    plan = session.plan(step, feeds)
    assert is_short(plan)
    written = [x for x in df.get_default_graph().get_operations() if x._origin.file == "deep.py"]
    for op in written:
        assert f"'{op.name}' (deep.py:{op._origin.line}) runs on" in plan.explain(op)
    for layer in (1, 5, DEPTH - 2):
        with pytest.raises(df.errors.InvalidArgumentError, match=rf"deep.py:{layer + 1}\).* 7 "):
            session.run(step, feeds | {rows[layer]: [7]})


def test_feeds_of_unlike_shapes_make_layers_unlike(local_session):
    model = Model(["dense", "own_feed"])
    odd = list(model.feeds)[5]
    feeds = model.feeds | {odd: model.feeds[odd][:1]}
    repeated = model.feeds | {odd: model.feeds[odd][[0] * ROWS]}
    sessions = [local_session(devices=[NUMPY]) for _ in range(2)]
    assert not is_short(sessions[0].plan(model.fetches, feeds))
    ours, theirs = (x.run(model.loss, y) for x, y in zip(sessions, (feeds, repeated), strict=True))
    assert ours == pytest.approx(theirs)


def test_equal_layers_run_on_opencl(local_session, monkeypatch):
    def options():
        return {"devices": 2, "strategy": df.distribute.MirroredStrategy()}

    short, _ = short_plans(local_session, monkeypatch, options, ["dense", "scale"])
    assert is_short(short)


def test_a_stored_plan_is_for_its_own_depth_and_constants(local_session, stored_results):
    losses = {}
    for depth, seed in [(11, 0), (12, 0), (11, 1)] * 2:
        with df.Graph().as_default():
            model = Model([], ending="inference")
            x, model.random = model.first, np.random.default_rng(seed)
            for layer in range(depth):
                x = model.layer_norm(model.frozen(x, layer), layer)
            session = local_session(devices=[NUMPY])
            assert is_short(session.plan(x, model.feeds))
            assert "runs on" in session.plan(x, model.feeds).explain("MatMul_5")
            found = session.run(x, model.feeds).tolist()
        assert losses.setdefault((depth, seed), found) == found
    assert (
        len(set(map(str, losses.values())))
        == len(list(stored_results.glob("plans/programs/*")))
        == 3
    )
