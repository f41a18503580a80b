"""What a plan and a run's log tell of a PyTorch step."""

import json
import threading
import time
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dataflow as df
from placement.dashboard.causes import whole_run
from placement.dashboard.reader import Logs
from tests.placement.strategies.models import numpy_devices

STEPS, SLEEP = 3, 0.05


def training(clears_first=True, **options):
    model = nn.Sequential(nn.Linear(8, 12), nn.LayerNorm(12), nn.Linear(12, 8, bias=False))
    optimizer = torch.optim.AdamW(model.parameters())

    @df.torch.function(deterministic=True, **options)
    def step(x):
        if clears_first:
            optimizer.zero_grad()
        # The first layer is used twice, so its gradients are sums.
        loss = model[0](model(x)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if not clears_first:
            optimizer.zero_grad()
        return loss

    return model, step


@pytest.mark.parametrize("clears_first", [True, False])
def test_gradients_updates_and_state_are_tied_to_their_weights(clears_first):
    strategy = df.distribute.MirroredStrategy()
    model, step = training(clears_first, devices=numpy_devices(2), strategy=strategy)
    plan = json.loads(step.plan(torch.ones(8, 8)).to_json())
    ops = {op["name"]: op for op in plan["ops"]}
    weights = {name.replace(".", "/"): x.nbytes for name, x in model.named_parameters()}
    summed = [(ops[m["op"]], m["bytes"]) for x in plan["collectives"] for m in x["members"]]
    assert {op["weight"]: nbytes for op, nbytes in summed if op["backward"]} == weights
    gradients = [op for op in ops.values() if op["backward"] and op["weight"]]
    assert all(op["type"]["bytes"] == weights[op["weight"]] for op in gradients)
    last = [(op["weight"], op["type"]["bytes"]) for op in ops.values() if op["kind"] == "addcdiv"]
    assert last == list(weights.items())
    (clip,) = (op for op in ops.values() if op["kind"] == "clamp")
    assert clip["update"] and clip["weight"] is None

    held = Counter()
    for tensor in plan["programs"][0]["tensors"]:
        if tensor["op"] and ops[tensor["op"]]["kind"] == "variable":
            assert tensor["op"].startswith(ops[tensor["op"]]["weight"])
            held[tensor["kind"]] += tensor["bytes"] / sum(weights.values())
    kept = {"gradient": 1} if clears_first else {}
    assert held == pytest.approx({"variable": 1, "state": 2} | kept)


def test_a_split_is_on_an_axis_of_the_ops_own_shape():
    """Attention has a second result, and its gradient's ops stand for a kernel with three."""
    *projections, mix = (nn.Linear(32, 32) for _ in range(4))
    strategy = df.distribute.ShardedStrategy(tensor_parallel=2)

    @df.torch.function(devices=numpy_devices(2), strategy=strategy, deterministic=True)
    def step(x):
        heads = [layer(x).unflatten(-1, (4, 8)).transpose(1, 2) for layer in projections]
        attended = nn.functional.scaled_dot_product_attention(*heads)
        mix(attended.transpose(1, 2).flatten(2)).square().sum().backward()

    ops = json.loads(step.plan(torch.ones(3, 10, 32)).to_json())["ops"]
    split = {op["name"]: op for op in ops if op["sharding"] and op["sharding"]["kind"] == "split"}
    assert split["addmm"]["sharding"]["shapes"] == [[30, 16]]
    assert split["attention"]["sharding"]["parts"] == 2
    for op in split.values():
        for piece in op["sharding"]["shapes"]:
            sizes = enumerate(zip(piece, op["type"]["shape"], strict=True))
            assert {axis for axis, (part, whole) in sizes if part != whole} <= set(
                op["sharding"]["axes"]
            )


def slow(batch):
    time.sleep(SLEEP)
    return torch.stack(batch)


def test_a_loader_the_script_and_copies_each_have_their_own_time(tmp_path):
    model, step = training(devices=numpy_devices(1), logdir=tmp_path)
    loader = DataLoader(torch.ones(4 * STEPS, 8), 4, collate_fn=slow)
    for x in loader:
        step(x)
        # A loader on another thread holds up no step. This wait for it is the script's.
        other = threading.Thread(target=list, args=[loader])
        other.start()
        other.join()
        model[0].weight.grad.norm()
    step.session.close()
    seconds = {x.name: x.seconds for x in whole_run(Logs(tmp_path).runs()[0]).causes}
    assert seconds["input"] >= (STEPS - 1) * SLEEP
    assert seconds["between"] >= (STEPS - 1) * STEPS * SLEEP
    assert {"guards", "copying"} <= seconds.keys()
