"""An output layer and its loss run in blocks of rows, and give what they do whole."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dataflow as df
from placement.schedule.program import Launch
from placement.targets.logits import blocks
from tests.dataflow.oracle import Oracle
from tests.dataflow.torch.converting import converted, with_gradients

NUMPY = df.LogicalDevice("CPU", driver="numpy")
BATCH, LENGTH, DEPTH, CLASSES = 5, 13, 6, 37


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_ROWS", {"cpu": 9, "gpu": 30})
    monkeypatch.setattr(blocks, "_BYTES", 1)
    monkeypatch.setenv("DATAFLOW_DISABLE", "plan_cache")


def most_rows(plan):
    """Of anything stored that has a number for each class."""
    steps = (x for program in plan._schedule.programs for x in program.steps)
    types = [y.type for x in steps if isinstance(x, Launch) for y in x.outputs]
    return max(x.size // CLASSES for x in types if x.shape[-1:] == (CLASSES,))


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def focal(logits, labels):
    losses = entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean() + logits.logsumexp(-1).square().mean()


def with_accuracy(logits, labels):
    return entropy(logits, labels), (logits.argmax(-1) == labels).sum()


BLOCKED = {
    "ignored": entropy,
    "shifted": lambda x, y: entropy(x[:, :-1], y[:, 1:], label_smoothing=0.1),
    "weighted": lambda x, y: entropy(x, y, weight=torch.arange(CLASSES) / 9.0, reduction="sum"),
    "capped": lambda x, y: entropy((x / 3).tanh() * 3, y, reduction="none"),
    "soft": lambda x, y: -(x.log_softmax(-1) * (y[..., None] * torch.arange(CLASSES)).cos()).sum(),
    "focal": focal,
    "accuracy": with_accuracy,
}
WHOLE = {
    "returned": lambda x, y: (entropy(x, y), x.detach()),
    "coupled": lambda x, y: entropy(x, y).square(),
    "transposed": lambda x, y: (x.log_softmax(-1).flatten(0, 1).log_softmax(0) ** 2).sum(),
}


@pytest.mark.parametrize("name", BLOCKED | WHOLE)
def test_pytorch_s_losses_with_tied_weights(local_session, small_blocks, name):
    torch.manual_seed(0)
    words, labels = torch.randint(CLASSES, (2, BATCH, LENGTH))
    labels[1], labels[3, 4:] = -100, -100
    arguments = torch.randn(CLASSES, DEPTH).double(), torch.randn(CLASSES).double(), words, labels

    @with_gradients
    def step(table, bias, words, labels):
        logits = F.linear(F.embedding(words, table).tanh(), table, bias)
        return (BLOCKED | WHOLE)[name](logits.float() if name == "weighted" else logits, labels)

    ours, session = converted(step, *arguments), local_session(devices=[NUMPY])
    expected = torch.utils._pytree.tree_leaves(step(*arguments))
    tolerance = 1e-4 if name in ("weighted", "soft") else 1e-6
    torch.testing.assert_close(
        ours(*arguments, session=session), expected, rtol=tolerance, atol=tolerance
    )
    rows = most_rows(session.plan(ours.outputs, ours.feeds(*arguments)))
    assert rows <= 9 if name in BLOCKED else rows == BATCH * LENGTH


def model(classes=CLASSES, depth=DEPTH):
    rng = np.random.default_rng(0)
    x, y = df.placeholder(df.float32, [None, None, depth]), df.placeholder(df.int32, [None, None])
    shapes = (depth, depth), (depth, classes), (classes,)
    first, last, bias = (df.Variable(rng.normal(0, 0.4, shape).astype("f")) for shape in shapes)
    logits = df.tanh(x @ first) @ last + bias
    loss = df.reduce_mean(df.nn.sparse_softmax_cross_entropy_with_logits(y, logits))

    def feeds(*shape):
        return {x: rng.normal(size=(*shape, depth)), y: rng.integers(classes, size=shape)}

    return [loss, df.train.MomentumOptimizer(0.5, 0.5).minimize(loss)], feeds


@pytest.mark.parametrize(
    "options",
    [
        {"devices": [NUMPY]},
        {"devices": [NUMPY] * 2, "strategy": df.distribute.MirroredStrategy(shares=[2, 3])},
        {"devices": [NUMPY] * 2, "strategy": df.distribute.MirroredStrategy(shard_optimizer=True)},
        {"devices": [NUMPY] * 2, "strategy": df.distribute.MirroredStrategy(microbatches=2)},
    ],
)
def test_training_at_changing_sizes(local_session, small_blocks, options):
    (fetches, feeds), session, oracle = model(), local_session(**options), Oracle()
    for shape in (10, 7), (10, 5), (9, 6), (8, 8):
        given = feeds(*shape)
        found, expected = (x.run(fetches, given)[0] for x in (session, oracle))
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert most_rows(session.plan(fetches, given)) <= 18


def test_a_model_trains_in_less_memory_than_its_logits(local_session, monkeypatch):
    rows, classes = 2051, 5003
    (fetches, feeds), oracle = model(classes, 16), Oracle()
    device = df.LogicalDevice("CPU", memory_limit=rows * classes)
    session, given = local_session(devices=[device]), feeds(1, rows)
    for _ in range(2):
        found, expected = (x.run(fetches, given)[0] for x in (session, oracle))
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    monkeypatch.setenv("DATAFLOW_DISABLE", "logit_blocks")
    with pytest.raises(df.errors.ResourceExhaustedError):
        local_session(devices=[device]).plan(fetches, given)


def test_the_placer_keeps_them_on_one_device_where_only_blocks_fit(local_session):
    rows, classes = 4096, 20_000
    fetches, feeds = model(classes, 64)
    device = df.LogicalDevice("CPU", driver="numpy", memory_limit=rows * classes)
    plan = local_session(devices=[device] * 2).plan(fetches, feeds(1, rows))
    assert max(x.nbytes for x in plan._schedule.programs) <= rows * classes
