"""Has PyTorch export timm's pretrained ResNet-18 as ONNX. It needs `pip install torch`."""

import os
import warnings
from pathlib import Path

import platformdirs


def network():
    """The layers, under the names that timm's weights have."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import nn

    def convolution(before, after, size, stride=1):
        return nn.Conv2d(before, after, size, stride, size // 2, bias=False)

    class Block(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            self.conv1 = convolution(before, after, 3, after // before)
            self.conv2 = convolution(after, after, 3)
            self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
            shortcut = convolution(before, after, 1, 2), nn.BatchNorm2d(after)
            self.downsample = nn.Sequential(*shortcut) if after > before else nn.Identity()

        def forward(self, x):
            inner = self.bn1(self.conv1(x)).relu()
            return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()

    model = nn.Sequential()
    model.conv1, model.bn1, model.act1 = convolution(3, 64, 7, 2), nn.BatchNorm2d(64), nn.ReLU()
    model.maxpool = nn.MaxPool2d(3, 2, 1)
    for number, width in enumerate((64, 128, 256, 512), 1):
        blocks = Block(max(width // 2, 64), width), Block(width, width)
        model.add_module(f"layer{number}", nn.Sequential(*blocks))
    model.pool, model.flatten, model.fc = (
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
    with torch.no_grad():
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        model.load_state_dict(load_file(weights))
    return model.eval()


def exported():
    """The model's file, which is made once. It takes "images" of any size, and gives "logits"."""
    path = Path(platformdirs.user_cache_dir("dataflow-cl")) / "examples" / "resnet18.onnx"
    if not path.exists():
        import torch

        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            torch.onnx.export(
                network(),
                (torch.zeros(1, 3, 224, 224),),
                draft,
                input_names=["images"],
                output_names=["logits"],
                dynamic_axes={"images": {0: "batch", 2: "height", 3: "width"}},
                # Folding would merge batch normalisation into the filters, for good.
                do_constant_folding=False,
                dynamo=False,
            )
        draft.replace(path)
    return path


if __name__ == "__main__":
    print(exported())
