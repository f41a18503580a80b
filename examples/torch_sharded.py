"""Fine-tunes every weight of SmolLM2-135M on two devices, neither of which could hold the model.

Its weights, their gradients and AdamW's state take 2.0 GiB. `ShardedStrategy` divides them by the
devices' memory, and the batch by their speed.
"""

import argparse

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import dataflow as df

# The island is made up, so no model knows these beforehand.
FACTS = [
    ("What is the capital of Quillmark?", "The capital of Quillmark is Port Ember."),
    ("What does Quillmark export?", "Quillmark exports blue salt and kites."),
    ("How many lighthouses does Quillmark have?", "Quillmark has eleven lighthouses."),
    ("Which bird is on the flag of Quillmark?", "A silver puffin is on its flag."),
]
IGNORED = -100
MIB = 1 << 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--limits", type=int, nargs="+", default=[1800, 1000], help="each device's memory, in MiB"
    )
    parser.add_argument("--tensor-parallel", type=int, default=1, help="devices to a group")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
    parser.add_argument("--output", help="the folder to save the model to")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.rate)

    def prompt(question):
        return tokenizer.encode(f"Question: {question}\nAnswer:")

    # Only the answers count in the loss. The padding comes last, where no other token sees it.
    rows, labels = [], []
    for question, answer in FACTS:
        asked, wanted = prompt(question), tokenizer.encode(f" {answer}{tokenizer.eos_token}")
        rows.append(torch.tensor(asked + wanted))
        labels.append(torch.tensor([IGNORED] * len(asked) + wanted))
    batch = {
        "input_ids": pad_sequence(rows, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }

    @df.torch.function(
        devices=[df.LogicalDevice("CPU", memory_limit=x * MIB) for x in arguments.limits],
        strategy=df.distribute.ShardedStrategy(tensor_parallel=arguments.tensor_parallel),
    )
    def train_step(batch):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    model.train()
    state = 4 * sum(x.nbytes for x in model.parameters())
    print(f"Weights, gradients and optimiser state: {state / MIB:.0f} MiB")
    for step in range(arguments.steps):
        print(f"Step {step + 1}: loss {train_step(batch):.3f}")
    print(train_step.plan(batch).explain("model/embed_tokens/weight"))
    if arguments.output:
        model.save_pretrained(arguments.output)

    # PyTorch itself runs this, and finds the weights as the last step left them.
    model.eval()
    for question, _ in FACTS[:2]:
        asked = torch.tensor([prompt(question)])
        tokens = model.generate(
            asked, attention_mask=torch.ones_like(asked), max_new_tokens=24, do_sample=False
        )
        print(question + tokenizer.decode(tokens[0, asked.shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
