"""Teaches SmolLM2-135M a few facts with LoRA, and then asks it about them. It needs `peft`.

Only the adapters have gradients and optimiser state. The frozen weights go to the devices once.
"""

import argparse
import json

import peft
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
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


def read(path):
    """Pairs of a question and its answer."""
    if path is None:
        return FACTS
    with open(path, encoding="utf-8") as file:
        rows = [json.loads(line) for line in file if line.strip()]
    return [(row["question"], row["answer"]) for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "questions", nargs="*", help="to ask afterwards; by default two of the data's"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--data", help="a JSON Lines file with a `question` and an `answer` in each"
    )
    parser.add_argument("--devices", type=int, default=2, help="how many share each batch")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--rate", type=float, default=2e-3, help="the learning rate")
    parser.add_argument("--output", help="the folder to save the adapters to")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    facts, tokenizer = read(arguments.data), AutoTokenizer.from_pretrained(arguments.model)
    base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]
    )
    model = peft.get_peft_model(base, adapters)

    def prompt(question):
        return tokenizer.encode(f"Question: {question}\nAnswer:")

    def collate(pairs):
        """Only the answers count in the loss."""
        rows, labels = [], []
        for question, answer in pairs:
            asked, wanted = prompt(question), tokenizer.encode(f" {answer}{tokenizer.eos_token}")
            rows.append(torch.tensor(asked + wanted))
            labels.append(torch.tensor([IGNORED] * len(asked) + wanted))
        # The padding comes last, where a causal model's other tokens never see it.
        return {
            "input_ids": pad_sequence(rows, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }

    loader = DataLoader(facts, batch_size=4, shuffle=True, collate_fn=collate)
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, arguments.rate)

    @df.torch.function(devices=arguments.devices, strategy=df.distribute.MirroredStrategy())
    def train_step(batch):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    model.train()
    for epoch in range(arguments.epochs):
        losses = [train_step(batch) for batch in loader]
        print(f"Epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}")
    if arguments.output:
        model.save_pretrained(arguments.output)

    # PyTorch itself runs this, and finds the adapters as the last step left them.
    model.eval()
    for question in arguments.questions or [question for question, _ in facts[:2]]:
        asked = torch.tensor([prompt(question)])
        tokens = model.generate(
            asked, attention_mask=torch.ones_like(asked), max_new_tokens=24, do_sample=False
        )
        print(question + tokenizer.decode(tokens[0, asked.shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
