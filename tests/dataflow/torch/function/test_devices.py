"""A step under each strategy, on OpenCL and on Ray, and what is shown of it."""

import copy
import json
import os
import signal

import numpy as np
import pytest
import torch
from torch import nn

import dataflow as df
from dataflow.core.origin import Phase
from tests.dataflow.torch.function.scripts import (
    NUMPY,
    agrees,
    batch,
    decorate,
    loss_of,
    mlp,
    step_of,
    traces,
    training,
)
from tests.workers.driver.test_recovery import plant
from tests.workers.killing import Killer

STRATEGIES = {
    "auto": None,
    "mirrored": df.distribute.MirroredStrategy(),
    "uneven": df.distribute.MirroredStrategy(shares=[1, 3], microbatches=2),
    "sharded optimiser": df.distribute.MirroredStrategy(shard_optimizer=True),
    "pipelined": df.distribute.PipelineStrategy(microbatches=2),
    "parameter servers": df.distribute.ParameterServerStrategy(),
    "sharded": df.distribute.ShardedStrategy(),
}


def normalised():
    layers = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)
    return nn.Sequential(*layers)


def trained(decorator):
    model = normalised()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)

    @decorator
    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(model, x, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.item()

    for rows in (9, 5, 9):
        yield step(*batch(rows))
        scheduler.step()
    yield model.state_dict(), optimizer.state_dict(), [p.grad for p in model.parameters()]


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_strategy_computes_the_same(name):
    (step,) = agrees(trained, devices=[NUMPY] * 2, strategy=STRATEGIES[name])
    assert traces(step) == 1


def test_opencl_computes_the_same():
    agrees(trained, devices=2, strategy=STRATEGIES["mirrored"])


def test_several_devices_mean_the_automatic_strategy():
    _, _, step = training(decorate, devices=[NUMPY] * 2)
    rivals = step.plan(*batch())._decisions.rivals
    assert {"one device", "mirrored", "pipelined"} <= {x.name for x in rivals}


def test_the_batch_is_split_and_the_optimisers_state_is_shared_out():
    _, _, step = training(decorate, devices=[NUMPY] * 2, strategy=STRATEGIES["sharded optimiser"])
    plan = step.plan(*batch(7))
    assert sorted(plan.shares.values()) == [3, 4]
    homes = plan._schedule.homes
    assert len(homes["0/weight"].devices) == 2
    moments = [x for name, x in homes.items() if "exp_avg" in name]
    assert len(moments) == 8 and not any(
        len([c for c in x.copies if not c.region]) > 1 for x in moments
    )


def test_a_batch_whose_size_the_code_fixes_is_split_all_the_same():
    weight = torch.randn(4, 3)
    step = decorate(
        lambda x, y: (x.view(6, 4) @ weight).sum() + y.sum(),
        devices=[NUMPY] * 2,
        strategy=STRATEGIES["mirrored"],
    )
    plan = step.plan(torch.ones(6, 4), torch.ones(6))
    assert sum(x.nbytes for x in plan._schedule.edges if x.type and x.type.rank) == 6 * 5 * 4


def test_a_steady_step_moves_only_its_batch_and_results(copies):
    _, _, step = training(decorate)
    step(*batch())
    copies.clear()
    step(*batch())
    plan = step.plan(*batch())
    moved = sum(edge.nbytes for edge in plan._schedule.edges if edge.type is not None)
    x, y = batch()
    # Besides those, Adam's few numbers.
    assert 0 <= moved - x.nbytes - y.nbytes - 4 <= 6 * 4
    assert not copies.read and not copies.write


def test_ops_have_their_modules_lines_and_phases(tmp_path):
    model = nn.ModuleDict({"encoder": mlp()})
    model.forward = lambda x: model["encoder"](x)
    step = decorate(step_of(model, torch.optim.SGD(model.parameters(), 0.1)), logdir=tmp_path)
    before = [p.clone() for p in model.parameters()]
    plan = step.plan(*batch())
    assert all(map(torch.equal, before, model.parameters()))
    assert "test_devices.py" in plan.explain("encoder/0/addmm")
    origins = [x._origin for x in step.session.graph.get_operations()]
    phases = {x.phase for x in origins if x.name.startswith("encoder/2/mm")}
    assert phases == {Phase.BACKWARD}
    assert "encoder/2/addmm" in {x.gradient_of for x in origins}
    assert {x.phase for x in origins if x.name.startswith("update/")} == {Phase.UPDATE}
    assert "encoder/0/weight" in json.dumps(json.loads(plan.to_json()))
    step(*batch())
    decorate(lambda x: x + 1, logdir=tmp_path)(torch.ones(2))
    arguments = [x for x in step.session.graph.get_operations() if x.name.startswith("argument")]
    assert {x._origin.file for x in arguments} == {__file__}
    step.session.close()
    assert os.listdir(tmp_path)


def test_activations_are_recomputed_when_memory_is_short():
    def plan(limit):
        layers = [x for _ in range(12) for x in (nn.Linear(32, 32), nn.Tanh())]
        model = nn.Sequential(nn.Linear(4, 32), *layers)
        device = df.LogicalDevice("CPU", driver="numpy", memory_limit=limit)
        step = decorate(step_of(model, torch.optim.SGD(model.parameters())), devices=[device])
        return step.plan(*batch(16384))

    assert not plan(None)._decisions.recomputed
    assert plan(22 * 2**20)._decisions.recomputed


def test_a_killed_worker_changes_no_loss(on_ray):
    def script(decorator):
        model, optimizer, step = training(decorator)
        for number in range(4):
            if number == 2 and hasattr(step, "session"):
                plant(step.session, 1, "all-reduce", 0.5)
            yield step(*batch())
        yield model.state_dict(), optimizer.state_dict()

    with pytest.warns(UserWarning, match="has died.*a snapshot and 2 runs"):
        agrees(script, devices=[NUMPY] * 2, strategy=STRATEGIES["sharded"], deterministic=True)


@pytest.mark.parametrize("name", ["sharded", "pipelined"])
def test_seeded_kills_between_pythons_writes_end_with_the_undisturbed_state(name, tmp_path):
    def run(kills):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 40), nn.Dropout(), nn.Linear(40, 40), nn.Linear(40, 3))
        model[2].requires_grad_(False)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        step = decorate(step_of(model, optimizer), devices=[NUMPY] * 2, strategy=STRATEGIES[name])
        (x, y), seen = batch(6), []
        for number in range(10):
            if number in kills:
                Killer(step.session).in_next_step(*kills[number])
            seen.append(step(x.normal_(), y))
            scheduler.step()
            if number == 1:
                step.save(tmp_path / "step")
            elif number in (2, 6):
                model[2].weight.mul_(0.5)
            elif number == 3:
                model[0].weight.data.clamp_(-0.2, 0.2)
            elif number == 4:
                step.restore(tmp_path / "step")
            elif number == 7:
                model[2].weight.data = torch.ones(40, 40) / 40
        step.session.close()
        return seen, model.state_dict(), optimizer.state_dict()

    rng = np.random.default_rng(0)
    kills = {number: (number % 2, rng.random()) for number in (3, 4, 6, 7, 9)}
    with pytest.warns(UserWarning, match="from a snapshot.*No step was lost"):
        found = run(kills)
    torch.testing.assert_close(found, run({}), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*(died|dead|lost)")
def test_state_that_was_lost_raises_an_error_until_it_is_loaded_again(on_ray):
    model, (x, y) = mlp(), batch()
    saved = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @decorate
    def step():
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        optimizer.step()

    step()
    expected = copy.deepcopy(model.state_dict())
    step()
    os.kill(step.session.devices[0].pid, signal.SIGKILL)
    for use in (step, model.state_dict):
        with pytest.raises(df.errors.UnavailableError):
            use()
    model.load_state_dict(saved)
    step()
    torch.testing.assert_close(model.state_dict(), expected)
