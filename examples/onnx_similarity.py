"""Ranks sentences by how close they are in meaning to the first, with MiniLM from Hugging Face."""

import argparse

from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

import dataflow as df

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I get my bicycle repaired?",
    "The soup needs more salt.",
    "This shop fixes flat tyres and broken chains on bikes.",
    "Interest rates rose again in March.",
]


class Encoder:
    """Adds the model to the default graph. `embeddings` has a unit vector for each sentence."""

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
        self.model = df.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), trainable=False)
        mask = df.cast(self.model.inputs["attention_mask"], df.float32)[:, :, None]
        total = df.reduce_sum(self.model.outputs["last_hidden_state"] * mask, axis=1)
        self.embeddings = df.nn.l2_normalize(total, axis=1)

    def feeds(self, sentences):
        tokens = self.tokenizer(sentences, padding=True, truncation=True, return_tensors="np")
        return {tensor: tokens[name] for name, tensor in self.model.inputs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences, encoder = parser.parse_args().sentences, Encoder()
    with df.Session() as sess:
        first, *others = sess.run(encoder.embeddings, encoder.feeds(sentences))
    print(sentences[0])
    scores = [float(first @ other) for other in others]
    for score, sentence in sorted(zip(scores, sentences[1:], strict=True), reverse=True):
        print(f"{score:6.2f}  {sentence}")


if __name__ == "__main__":
    main()
