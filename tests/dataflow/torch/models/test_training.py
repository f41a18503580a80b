"""Five steps of AdamW, with a scheduler and clipping, give PyTorch's losses and weights."""

import pytest

import dataflow as df
from tests.dataflow.torch.models.families import FAMILIES
from tests.dataflow.torch.models.other_families import OTHER_FAMILIES
from tests.dataflow.torch.models.training import SIZES, check_training, shares_of_work

# Compiling takes most of the time, so in CI only these run on OpenCL, and the rest on NumPy.
ON_OPENCL = {("Llama", 2), ("LSTM", 1)}
# In CI these stand for the other families.
QUICK = "BLOOM", "Mixtral", "nn.Transformer", "GAN", "VAE", "GNN", "recommender", "3-D network"
# Part of their work is on all the batch's edges, or on its tokens sorted by expert.
COUPLED = "GNN", "Mixtral"


def on(count, driver):
    strategy = df.distribute.MirroredStrategy() if count > 1 else None
    return {"devices": [df.LogicalDevice("CPU", driver=driver)] * count, "strategy": strategy}


def assert_split(step, batch):
    """Each device does its own rows' share of the products and convolutions, and no more."""
    plan = step.plan(batch)
    rows = list(plan.shares.values())
    assert min(rows) > 0
    assert shares_of_work(plan) == pytest.approx([x / sum(rows) for x in rows], abs=0.05)


def long_unless(is_quick, *values):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.long)


@pytest.mark.parametrize(
    ("name", "count", "driver"),
    [
        long_unless(((name, count) in ON_OPENCL) == (driver == "opencl"), name, count, driver)
        for name in FAMILIES
        for count in (1, 2)
        for driver in ("numpy", "opencl")
    ],
)
def test_five_steps(name, count, driver):
    step, batch = check_training(
        FAMILIES[name], **on(count, None if driver == "opencl" else driver)
    )
    assert all((device.driver == "numpy") == (driver == "numpy") for device in step.session.devices)
    # Images are first traced with their sides fixed. MobileNet's own code takes `int` of each side.
    assert step._steps.count <= (len(SIZES) if name == "MobileNet" else 2)
    if count == 2:
        assert_split(step, batch)


@pytest.mark.parametrize("name", [long_unless(name in QUICK, name) for name in OTHER_FAMILIES])
def test_other_families(name):
    step, batch = check_training(OTHER_FAMILIES[name], SIZES[:2], **on(2, "numpy"))
    if name not in COUPLED:
        assert_split(step, batch)
