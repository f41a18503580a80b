"""What Python sees of the state between calls, and what it writes there."""

import copy
import ctypes
import gc
import io
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import dataflow as df
from dataflow.errors import UnimplementedError
from tests.dataflow.torch.function.scripts import (
    NUMPY,
    agrees,
    batch,
    decorate,
    mlp,
    programs,
    traces,
    training,
)

pytestmark = pytest.mark.usefixtures("small_heap")


def saved(item):
    file = io.BytesIO()
    torch.save(item, file)
    assert b"dataflow" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not isinstance(item, nn.Module))


def assigned(tensor):
    other = torch.empty(0)
    other.data = tensor
    return other


READS = {
    "state_dict": lambda model: model.state_dict(),
    "torch.save": lambda model: saved(dict(model.named_parameters())),
    "torch.save of the model": lambda model: saved(model).state_dict(),
    "safetensors": lambda model: safetensors.torch.load(safetensors.torch.save(model.state_dict()))[
        "0.bias"
    ],
    "deepcopy": lambda model: list(copy.deepcopy(model).parameters()),
    "copy": lambda model: copy.copy(model[0].bias),
    "pickle": lambda model: list(pickle.loads(pickle.dumps(model)).parameters()),
    "an eager call": lambda model: model(torch.ones(2, 4)),
    "tolist": lambda model: model[0].bias.tolist(),
    "text": lambda model: [
        round(float(x), 2) for x in repr(model[2].bias).split("[")[1].split("]")[0].split(",")
    ],
    "a list": lambda model: torch.cat(tensors=[model[0].bias, model[2].bias]),
    "torch.tensor": lambda model: torch.tensor(model[0].bias),
    "as_tensor": lambda model: torch.as_tensor(model[0].bias, dtype=torch.float64),
    "another's data": lambda model: assigned(model[0].bias) + 0,
    "Parameter": lambda model: nn.Parameter(model[0].bias),
    "double": lambda model: copy.deepcopy(model).double().state_dict(),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", READS)
def test_python_reads_the_current_value(name):
    def script(decorator):
        model, _, step = training(decorator)
        for _ in range(2):
            step(*batch())
            yield READS[name](model)

    (step,) = agrees(script, 1e-2 if name == "text" else 1e-4)
    assert traces(step) == 1


def test_copies_are_ordinary_and_so_is_a_tensor_once_it_is_used():
    model, _, step = training(decorate)
    step(*batch())
    assert isinstance(model[0].weight, nn.Parameter)
    assert {type(x) for x in copy.deepcopy(model).parameters()} == {nn.Parameter}
    assert {type(x) for x in model.parameters()} == {nn.Parameter}
    step(*batch())
    assert {type(x) for x in model.state_dict().values()} == {torch.Tensor}
    assert not any(x.is_neg() for x in model.parameters())


def in_place(model):
    with torch.no_grad():
        model[0].weight[1] = 3


WRITES = {
    "load_state_dict": lambda model: model.load_state_dict(mlp().state_dict()),
    "assign": lambda model: model[0].load_state_dict(mlp()[0].state_dict(), assign=True),
    "through data": lambda model: model[0].weight.data.mul_(0.5),
    "data": lambda model: setattr(model[0].weight, "data", model[0].weight.data * 0.5),
    "in place": in_place,
    "init": lambda model: nn.init.normal_(model[2].weight),
    "numpy": lambda model: model[0].bias.detach().numpy().fill(1),
    "state_dict": lambda model: model.state_dict()["2.bias"].add_(1),
    "there and back": lambda model: model.double().float(),
    "shared memory": lambda model: model.share_memory()[0].bias.data.add_(1),
    "grad": lambda model: setattr(model[2].bias, "grad", torch.ones(3)),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_the_next_call(name):
    def script(decorator):
        model, _, step = training(decorator)
        for _ in range(3):
            yield step(*batch())
            WRITES[name](model)
        yield step(*batch()), model.state_dict()

    (step,) = agrees(script)
    if name not in ("assign", "grad"):
        assert (traces(step), programs(step)) == (1, 1)


ALIASES = {
    "state_dict": lambda model: model.state_dict()["0.weight"],
    "data": lambda model: model[0].weight.data,
    "view": lambda model: model[0].weight.detach().t()[1:],
    "numpy": lambda model: model[0].weight.detach().numpy(),
    "dlpack": lambda model: np.from_dlpack(model[0].weight.detach()),
}


@pytest.mark.parametrize("name", ALIASES)
@pytest.mark.parametrize("calls_before", [0, 1])
def test_an_alias_stays_one(name, calls_before, copies):
    def script(decorator):
        model, _, step = training(decorator)
        for _ in range(calls_before):
            step(*batch())
        alias = ALIASES[name](model)
        step(*batch())
        copies.clear()
        step(*batch())
        assert not copies.write and (isinstance(alias, np.ndarray) or not copies.read)
        yield alias
        alias[0] = 2
        yield step(*batch()), alias, model.state_dict()

    agrees(script)


def test_a_storage_that_is_kept_stays_current():
    def script(decorator):
        model, _, step = training(decorator)
        storage = model[0].bias.untyped_storage()
        step(*batch())
        yield torch.frombuffer(bytearray(storage.tolist()), dtype=torch.float32)

    agrees(script)


def test_a_tensor_over_an_array_follows_it():
    def script(decorator):
        table, total = np.ones(4, np.float32), np.zeros(4, np.float32)
        scale, kept = torch.from_numpy(table), torch.from_numpy(total)
        step = decorator(lambda x: kept.add_(x.sum(0) * scale + torch.from_numpy(table)) * 1)
        for _ in range(3):
            yield step(torch.randn(3, 4)), total
            table += 1

    agrees(script)


def test_a_small_array_that_the_step_makes_is_a_constant(copies):
    step = decorate(lambda x: x + torch.as_tensor(np.arange(6).reshape(2, 3).T))
    assert step(torch.zeros(3, 2)).tolist() == [[0, 3], [1, 4], [2, 5]] and not copies.write


def test_state_may_be_empty_complex_or_resized():
    def script(decorator):
        empty, weight = torch.zeros(0, 3), nn.Parameter(torch.randn(3, dtype=torch.cfloat))
        sized, optimizer = torch.ones(2), torch.optim.Adam([weight], 0.1)

        @decorator
        def step(x):
            optimizer.zero_grad()
            ((torch.cat([empty.add_(1), x]) * weight).abs().sum() * sized.sum()).backward()
            optimizer.step()

        for size in (2, 5):
            sized.resize_(size).fill_(1)
            step(torch.randn(2, 3))
            yield weight, weight.grad, empty

    agrees(script)


def test_transformers_loads_what_was_trained(tmp_path):
    def script(decorator):
        config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
        transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "first")
        model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "first")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @decorator
        def step(tokens):
            output = model(tokens, labels=tokens)
            output.loss.backward()
            optimizer.step()
            return output

        yield step(torch.randint(20, (2, 5))).past_key_values.layers[0].keys
        model.save_pretrained(tmp_path / "tuned")
        yield transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "tuned").state_dict()

    agrees(script)


def test_large_weights_give_their_stale_pages_back():
    weight = torch.ones(2**20)
    step = decorate(lambda: weight.mul_(2) is None)
    address = weight.data_ptr()
    step()
    assert (ctypes.c_float.from_address(address + 2**20).value == 0) == (sys.platform == "linux")
    assert weight.min() == weight.max() == 2


def test_weights_that_were_loaded_or_once_looked_at_stay_on_the_devices(tmp_path, copies):
    def loaded():
        safetensors.torch.save_file(mlp().state_dict(), tmp_path / "weights")
        model = mlp()
        model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
        model[0].bias = nn.Parameter(torch.from_numpy(np.zeros(6, np.float32)))
        model[2].bias.detach().numpy().copy()
        return model

    _, _, step = training(decorate, loaded)
    step(*batch())
    step(*batch())
    assert not copies.read and len(copies.write) == 4


def test_only_what_is_touched_is_copied(copies):
    model, optimizer, step = training(decorate)
    step(*batch())
    assert sorted(copies.write) == ["0/bias", "0/weight", "2/bias", "2/weight"]
    copies.clear()
    assert sum(p.numel() for p in model.parameters() if p.requires_grad and p.dim()) == 51
    assert optimizer.state[model[0].bias]["step"] == 1
    model[0].bias.sum()
    model[2].bias.data.add_(1)
    with torch.no_grad():
        model[2].weight.copy_(torch.ones(3, 6))
    step(*batch())
    assert (copies.read, sorted(copies.write)) == (["0/bias", "2/bias"], ["2/bias", "2/weight"])


def test_functions_share_a_session_or_move_the_state(copies):
    def script(decorator):
        model, _, step = training(decorator, devices=[NUMPY, NUMPY])
        alike = decorator(torch.no_grad()(lambda x: model(x)), devices=[NUMPY, NUMPY])
        follower = decorator(torch.no_grad()(lambda x: model(x)), devices=None)
        other = decorator(torch.no_grad()(lambda x: model(x)))
        for _ in range(2):
            step(*batch())
            copies.clear()
            yield alike(torch.ones(2, 4)), follower(torch.ones(2, 4))
            assert not copies.read and not copies.write
            yield other(torch.ones(2, 4))

    step, alike, follower, other = agrees(script)
    assert step.session is alike.session is follower.session is not other.session
    spelt_out = decorate(mlp(), devices=(NUMPY, NUMPY), strategy=df.distribute.AutoStrategy())
    assert spelt_out.session is step.session
    assert programs(other) == 1


def test_nothing_is_lost_with_a_function_or_a_session():
    def script(decorator):
        model, optimizer, step = training(decorator)
        step(*batch())
        if hasattr(step, "session"):
            step.session.close()
        yield model.state_dict(), step(*batch())
        del step
        gc.collect()
        yield model.state_dict(), optimizer.state_dict()

    agrees(script)


def test_the_devices_are_freed_when_the_model_is_dropped():
    _, _, kept = training(decorate)
    kept(*batch())
    variables = kept.session._runner.variables
    before = set(variables.homes())
    dropped = training(decorate)[2]
    dropped(*batch())
    assert len(variables.homes()) == 2 * len(before)
    del dropped
    gc.collect()
    kept(*batch())
    assert set(variables.homes()) == before
    session = weakref.ref(kept.session)
    del kept, _, variables
    gc.collect()
    gc.collect()
    assert session() is None


def test_a_failed_call_changes_nothing():
    model, optimizer, step = training(decorate)
    before, (x, y) = copy.deepcopy(model.state_dict()), batch()
    for good_calls in range(2):
        for bad in ((x[:, :3], y), (x, y + 3)):
            with pytest.raises((RuntimeError, df.errors.InvalidArgumentError)):
                step(*bad)
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
            assert [x["step"] for x in optimizer.state.values()] == [1] * 4 * good_calls
            assert all(p.grad is None for p in model.parameters())
        step(x, y)
        before = copy.deepcopy(model.state_dict())


EXITING = """
import atexit, torch, dataflow as df
total = torch.zeros(3)
atexit.register(lambda: print(total.tolist()))
devices = [df.LogicalDevice("CPU", driver="numpy")]
add = df.torch.function(lambda x: total.add_(x) is None, devices=devices)
add(torch.ones(3)), add(torch.ones(3))
"""


def test_an_exit_handler_sees_the_state_after_ray_has_gone():
    done = subprocess.run(
        [sys.executable, "-c", EXITING], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout.strip()) == (0, "[2.0, 2.0, 2.0]"), done.stderr


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_other_tracers_take_a_trained_model():
    def script(decorator):
        (model, _, step), x = training(decorator), batch()[0]
        step(*batch())
        yield torch.jit.trace(model, x)(x)
        step(*batch())
        yield torch.compile(model, backend="eager")(x)

    agrees(script)


def test_a_forked_loader_is_told_how_to_read_the_state():
    model, _, step = training(decorate)
    step(*batch())
    loader = torch.utils.data.DataLoader(
        [0],
        collate_fn=lambda _: model[0].bias.tolist(),
        num_workers=1,
        multiprocessing_context="fork",
    )
    with pytest.raises(UnimplementedError, match="before the fork"):
        list(loader)
    bias = model.state_dict()["0.bias"]
    assert list(loader) == [bias.tolist()]
