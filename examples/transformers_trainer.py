"""Trains a small Llama on the bytes of a text with `transformers.Trainer`, on any devices.

The whole step is captured, optimiser included. It needs `transformers` and `accelerate`.
"""

import argparse
from pathlib import Path

import torch
import transformers

import dataflow as df

LENGTH = 64


def trainer_class(**options):
    class Trainer(transformers.Trainer):
        @df.torch.function(**options)
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            # The Trainer's own update then finds no gradients, and does nothing.
            if self.accelerator.sync_gradients:
                if self.args.max_grad_norm > 0:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), self.args.max_grad_norm)
                self.optimizer.step()
                self.optimizer.zero_grad()
            return loss

    return Trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="how many share each batch")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md")
    parser.add_argument("--output", type=Path, default=Path("runs/trainer"))
    options = parser.parse_args()

    transformers.set_seed(0)
    tokens = torch.tensor(list(options.text.read_bytes()))
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH // 4)]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=16,
        learning_rate=0.005,
        logging_steps=0.1,
        # The script's tensors stay on the CPU. `devices` says where the step runs.
        use_cpu=True,
    )

    kind = trainer_class(devices=options.devices, strategy=df.distribute.MirroredStrategy())
    trainer = kind(transformers.LlamaForCausalLM(config), arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    print(f"Loss: {trainer.evaluate(rows)['eval_loss']:.2f}")


if __name__ == "__main__":
    main()
