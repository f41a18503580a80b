"""Fine-tunes DistilBERT to classify sentences, and saves it so that `transformers` loads it.

Each batch is padded to its own longest sentence, and one trace serves all those lengths.
"""

import argparse
import csv

import torch
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    get_linear_schedule_with_warmup,
)

import dataflow as df

SENTENCES = {
    "cooking": [
        "Simmer the lentils until they are soft.",
        "This dough needs another hour to rise.",
        "Add a pinch of salt.",
        "Roast the peppers, then peel them and keep their juice for the dressing.",
        "The oven was too hot for the meringues.",
        "Whisk two eggs into the warm milk.",
        "A squeeze of lemon lifts the whole stew.",
        "Fry the onions slowly in butter.",
    ],
    "sport": [
        "She won the race by half a second.",
        "The keeper saved a penalty in the last minute of extra time.",
        "Our team lost again.",
        "He served three aces in the final set.",
        "The coach brought on two substitutes after the break.",
        "They rowed the course in record time.",
        "A late goal settled the derby.",
        "The cyclists reach the mountain stage tomorrow.",
    ],
    "weather": [
        "Heavy rain will spread from the west overnight.",
        "Expect frost by dawn.",
        "The fog should lift before noon, leaving a bright and mild afternoon.",
        "Gales are forecast along the coast.",
        "It has not been this humid all summer.",
        "Snow is settling on the hills.",
        "Thunder rolled across the valley all evening.",
        "Tomorrow will be cloudy and cool.",
    ],
}
UNSEEN = ["Bake it until the crust is golden.", "Who scored?", "A storm is on its way."]


def read(path):
    """Pairs of a text and its label."""
    if path is None:
        return [(text, label) for label, texts in SENTENCES.items() for text in texts]
    with open(path, newline="", encoding="utf-8-sig") as file:
        return [(row["text"], row["label"]) for row in csv.DictReader(file)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=UNSEEN, help="to classify afterwards")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--data", help="a CSV file with the columns `text` and `label`")
    parser.add_argument("--devices", type=int, default=2, help="how many share each batch")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--rate", type=float, default=1e-4, help="the highest learning rate")
    parser.add_argument("--output", default="tuned", help="the folder to save to")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    examples = read(arguments.data)
    names = sorted({label for _, label in examples})
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSequenceClassification.from_pretrained(
        arguments.model, id2label=dict(enumerate(names)), dtype=torch.float32
    )

    def encode(texts):
        return tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")

    def collate(pairs):
        texts, labels = zip(*pairs, strict=True)
        return encode(texts) | {"labels": torch.tensor(list(map(names.index, labels)))}

    loader = DataLoader(examples, batch_size=8, shuffle=True, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.rate)
    steps = arguments.epochs * len(loader)
    scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    @df.torch.function(devices=arguments.devices, strategy=df.distribute.MirroredStrategy())
    def train_step(batch):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    model.train()
    for epoch in range(arguments.epochs):
        losses = []
        for batch in loader:
            losses.append(train_step(batch))
            scheduler.step()
        print(f"Epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}")
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)

    tuned = AutoModelForSequenceClassification.from_pretrained(arguments.output)
    guesses = tuned(**encode(arguments.sentences)).logits.argmax(1).tolist()
    for sentence, guess in zip(arguments.sentences, guesses, strict=True):
        print(f"{tuned.config.id2label[guess]}: {sentence}")


if __name__ == "__main__":
    main()
