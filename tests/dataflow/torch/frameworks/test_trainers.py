"""Whole steps under transformers' Trainer, Accelerate and Lightning, against the same without."""

import copy

import accelerate
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import dataflow as df
from examples.transformers_trainer import trainer_class

NUMPY = {"devices": [df.LogicalDevice("CPU", driver="numpy")]}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_the_trainer_logs_saves_and_resumes_as_it_would(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    first = transformers.LlamaForCausalLM(config)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (22, 6))]
    captured = trainer_class(**NUMPY)

    def train(kind, name, checkpoint=None):
        arguments = transformers.TrainingArguments(
            tmp_path / name,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            learning_rate=0.01,
            max_grad_norm=0.5,
            logging_steps=1,
            save_steps=3,
            eval_strategy="epoch",
            use_cpu=True,
        )
        trainer = kind(copy.deepcopy(first), arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train(checkpoint)
        names = ("loss", "eval_loss", "learning_rate")
        logs = [{x: entry[x] for x in names if x in entry} for entry in trainer.state.log_history]
        return trainer.model.state_dict(), logs

    expected = train(transformers.Trainer, "plain")
    assert_close(train(captured, "ours"), expected, atol=1e-4, rtol=1e-3)
    assert captured.training_step._steps.count <= 3
    resumed = train(captured, "resumed", str(tmp_path / "ours" / "checkpoint-3"))
    assert_close(resumed[0], expected[0], atol=1e-4, rtol=1e-3)


def test_accelerate_with_accumulation_clipping_and_a_scheduler():
    def train(decorate):
        torch.manual_seed(0)
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, loader = nn.Linear(4, 3), DataLoader(torch.randn(30, 4), batch_size=4)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model, optimizer, loader, scheduler = accelerator.prepare(
            model, optimizer, loader, scheduler
        )

        @decorate
        def step(x):
            accelerator.backward(model(x).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

        for x in loader:
            with accelerator.accumulate(model):
                step(x)
                scheduler.step()
        return model.state_dict()

    assert_close(train(df.torch.function(**NUMPY)), train(lambda step: step))


def test_lightning_with_manual_optimisation():
    import lightning

    def train(decorate):
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.automatic_optimization = nn.Linear(4, 3), False

            @decorate
            def update(self, x):
                optimizer, loss = self.optimizers(), self.layer(x).square().mean()
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
                return loss.detach()

            def training_step(self, x):
                self.log("loss", self.update(x))

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), 0.1)

        torch.manual_seed(0)
        trainer = lightning.Trainer(
            max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False
        )
        trainer.fit(model := Model(), DataLoader(torch.randn(16, 4), batch_size=4))
        return model.state_dict(), trainer.global_step, dict(trainer.callback_metrics)

    step = df.torch.function(**NUMPY)
    assert_close(train(step), train(lambda update: update))
