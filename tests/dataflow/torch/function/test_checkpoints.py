"""`save` and `restore`. The oracle is the run that was never stopped."""

import os

import pytest
import safetensors.torch
import torch
from torch import nn

import dataflow as df
from dataflow.support import spool
from dataflow.torch.state import cells
from tests.dataflow.torch.function.scripts import batch, decorate, mlp, step_of, traces, training


def noisy():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3))


def losses(step):
    return torch.stack([step(*batch()) for _ in range(3)])


def test_it_rolls_back_with_no_new_trace_and_no_copy_left_in_the_script(tmp_path, copies):
    model, optimizer, step = training(decorate, noisy)
    losses(step)
    path = step.save(tmp_path / "step")
    copies.clear()
    expected = losses(step)
    assert not copies.write and model[0].weight.__class__ is not nn.Parameter
    optimizer.param_groups[0]["lr"] = 1.0
    step.restore(path)
    assert torch.equal(losses(step), expected) and traces(step) == 1
    assert df.train.latest_checkpoint(tmp_path) == path
    assert "model.1.running_mean" in safetensors.torch.load_file(f"{path}.safetensors")


def test_a_new_script_restores_before_any_call(tmp_path):
    model, optimizer, step = training(decorate, noisy)
    losses(step)
    assert os.path.isfile(step.save(tmp_path / "step.safetensors"))
    again, its_optimizer, resumed = training(decorate, noisy)
    resumed.restore(tmp_path / "step")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(its_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    actual = losses(resumed)
    step.restore(tmp_path / "step")
    assert torch.equal(actual, losses(step))


def test_a_checkpoint_from_before_any_call_clears_the_optimiser(tmp_path):
    _, optimizer, step = training(decorate)
    step.save(tmp_path / "first")
    expected = losses(step)
    step.restore(tmp_path / "first")
    assert not optimizer.state
    assert torch.equal(losses(step), expected)


def test_gradients_and_loose_tensors_are_state_and_a_history_is_not(tmp_path):
    def script():
        model, carried, history = mlp(), {"last": None, "total": torch.zeros(3)}, []

        @decorate
        def step(x, _):
            out = model(x).sum(0)
            out.sum().backward()
            carried["total"] += out.detach() + (0 if carried["last"] is None else carried["last"])
            carried["last"] = out.detach()
            history.append(out.detach())
            return carried["total"] + model[2].bias.grad

        return step

    step = script()
    losses(step)
    step.save(tmp_path / "step")
    expected, resumed = losses(step), script()
    resumed.restore(tmp_path / "step")
    torch.testing.assert_close(losses(resumed), expected)


def test_state_among_the_arguments_is_restored_by_the_first_call(tmp_path):
    def script():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        step = decorate(lambda model, optimizer, x, y: step_of(model, optimizer)(x, y))
        return step, lambda x, y: step(model, optimizer, x, y)

    (step, call), (resumed, call_resumed) = script(), script()
    losses(call)
    step.save(tmp_path / "step")
    expected = losses(call)
    resumed.restore(tmp_path / "step")
    os.remove(tmp_path / "step.safetensors")
    assert torch.equal(losses(call_resumed), expected)


def test_a_large_state_stays_out_of_the_script_until_python_uses_it(tmp_path, monkeypatch):
    def wide():
        return nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 3))

    def moments(optimizer):
        return [state["exp_avg"] for state in optimizer.state.values() if state["exp_avg"].ndim > 1]

    monkeypatch.setattr(spool, "HEAP_BYTES", 0)
    model, optimizer, step = training(decorate, wide)
    losses(step)
    step.save(tmp_path / "step")
    expected = losses(step)
    again, its_optimizer, resumed = training(decorate, wide)
    resumed.restore(tmp_path / "step")
    resumed.save(tmp_path / "step")
    resumed.restore(tmp_path / "step")
    os.remove(tmp_path / "step.safetensors")
    assert [cells.find(x).is_stale for x in moments(its_optimizer)] == [True] * 2
    assert torch.equal(losses(resumed), expected)
    resumed.session.close()
    assert all(cells.find(x).is_stale for x in (*moments(its_optimizer), again[0].weight))
    torch.testing.assert_close(again[2].weight, model[2].weight, rtol=0, atol=0)
    x, y = batch()
    assert torch.equal(resumed(x, y), step(x, y))
    torch.testing.assert_close(its_optimizer.state_dict(), optimizer.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_does_not_fit_restores_nothing(tmp_path):
    training(decorate)[2].save(tmp_path / "step")
    wider = lambda: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5))  # noqa: E731
    model, _, step = training(decorate, wider)
    before = model[0].weight.clone()
    with pytest.raises(
        df.errors.InvalidArgumentError, match=r"'model.2.bias' is .*\[5\], and .*\[3\]"
    ):
        step.restore(tmp_path / "step")
    with pytest.raises(df.errors.NotFoundError, match=r"'model.1.weight' is not in the checkpoint"):
        training(decorate, noisy)[2].restore(tmp_path / "step")
    file = tmp_path / "step.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    with pytest.raises(df.errors.DataLossError):
        step.restore(tmp_path / "step")
    assert torch.equal(model[0].weight, before)
