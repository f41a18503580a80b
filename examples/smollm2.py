"""Has PyTorch export SmolLM2-135M as an ONNX decoder. It needs `pip install torch transformers`."""

import os
import warnings
from pathlib import Path

import platformdirs

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def export(model, path):
    """Any `transformers` decoder, with the names that Hugging Face's own exports have."""
    import torch
    from transformers import DynamicCache

    config = model.config
    parts = [f"{n}.{x}" for n in range(config.num_hidden_layers) for x in ("key", "value")]
    pasts, presents = ([f"{side}.{x}" for x in parts] for side in ("past_key_values", "present"))

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, positions, *past):
            cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
            logits = self.model(ids, mask, positions, cache, use_cache=True).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    past = [torch.zeros(2, config.num_key_value_heads, 4, width) for _ in parts]
    ids = torch.ones(2, 3, dtype=torch.int64)
    axes = {name: {0: "batch", 1: "new"} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "all"}
    axes |= {name: {0: "batch", 2: "past"} for name in pasts}
    axes |= {name: {0: "batch", 2: "all"} for name in presents}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Step().eval(),
            (ids, torch.ones(2, 7, dtype=torch.int64), ids.cumsum(1) + 3, *past),
            path,
            input_names=["input_ids", "attention_mask", "position_ids", *pasts],
            output_names=["logits", *presents],
            dynamic_axes=axes,
            dynamo=False,
        )


def exported():
    """The model's file, which is made once."""
    path = Path(platformdirs.user_cache_dir("dataflow-cl")) / "examples" / "smollm2.onnx"
    if not path.exists():
        import torch
        from transformers import AutoModelForCausalLM

        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        export(AutoModelForCausalLM.from_pretrained(NAME, **options), draft)
        draft.replace(path)
    return path


if __name__ == "__main__":
    print(exported())
