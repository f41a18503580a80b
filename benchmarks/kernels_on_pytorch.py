"""PyTorch's side of kernels.py. As a script, it runs in an environment of its own.

Its argument is a number of CPU threads. It answers each line of JSON that describes a problem with
its least time.
"""

import json
import sys
import time
from functools import partial

import torch

BURST_SECONDS = 0.03
GPU_LAUNCHES = 10


def launcher(request, operands):
    """A function that queues the problem, and one that puts its result's axes in our order."""
    kind, first = request["kind"], operands[0]
    if kind.startswith("conv"):
        return _convolution(request, operands)
    out = first.new_empty(request["result"])
    if kind == "matmul":
        a, b = (x.mT if flip else x for x, flip in zip(operands, request["flips"], strict=True))
        launch = partial(torch.matmul, a, b, out=out)
    elif kind == "reduce_add":
        launch = partial(torch.sum, first, request["axes"], keepdim=out.ndim == first.ndim, out=out)
    elif kind == "transpose":
        launch = partial(out.copy_, first.T)
    else:
        launch = partial(getattr(torch, kind), *operands, out=out)
    return launch, lambda result: result


def _convolution(request, operands):
    kind, (first, second) = request["kind"], operands
    result = first.new_empty(request["result"])
    images, filters, outputs = {
        "conv": (first, second, result),
        "convinputgrad": (result, second, first),
        "convfiltergrad": (first, result, second),
    }[kind]
    height, width, before, _ = filters.shape
    # Channels lie last, as ours do.
    x, grad = images.permute(0, 3, 1, 2), outputs.permute(0, 3, 1, 2)
    w = filters.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    window = [request["stride"]] * 2, [height // 2, width // 2], [1, 1]
    groups = images.shape[3] // before
    if kind == "conv":
        return partial(torch.conv2d, x, w, None, *window, groups), lambda y: y.permute(0, 2, 3, 1)
    wanted = [kind == "convinputgrad", kind == "convfiltergrad", False]
    backward = torch.ops.aten.convolution_backward
    launch = partial(backward, grad, x, w, None, *window, False, [0, 0], groups, wanted)
    if kind == "convinputgrad":
        return launch, lambda grads: grads[0].permute(0, 2, 3, 1)
    return launch, lambda grads: grads[1].permute(2, 3, 1, 0)


def least_seconds(launch, device="cpu"):
    """Its first launch, in which a library may choose its method, is over before this."""
    times, count = [], 1 if device == "cpu" else GPU_LAUNCHES
    while sum(times) < BURST_SECONDS:
        start = time.perf_counter()
        for _ in range(count):
            launch()
        if device != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return min(times) / count


def main():
    torch.set_num_threads(int(sys.argv[1]))
    for line in sys.stdin:
        request = json.loads(line)
        launch, _ = launcher(request, [torch.randn(shape) for shape in request["shapes"]])
        launch()
        print(least_seconds(launch), flush=True)


if __name__ == "__main__":
    main()
