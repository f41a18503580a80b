"""PyTorch's side of kernels.py, in an environment of its own.

Its argument is a number of CPU threads, or 0 for a card. It prints the device's name, and then
answers each line of JSON that describes a problem with its least time.
"""

import json
import sys
import time
from functools import partial

import torch

BURST_SECONDS = 0.03
CARD_LAUNCHES = 10


def launcher(request, device):
    if request["kind"] == "matmul":
        operands = (torch.randn(shape, device=device) for shape in request["shapes"])
        a, b = (x.mT if flip else x for x, flip in zip(operands, request["flips"], strict=True))
        return partial(torch.matmul, a, b, out=a @ b)
    first, second, result = *request["shapes"], request["result"]
    images, filters, outputs = {
        "conv": (first, second, result),
        "convinputgrad": (result, second, first),
        "convfiltergrad": (first, result, second),
    }[request["kind"]]
    height, width, before, after = filters
    # Channels lie last, as ours do.
    x, w, grad = (
        torch.randn(shape, device=device).permute(0, 3, 1, 2)
        for shape in (images, (after, height, width, before), outputs)
    )
    window, groups = (
        ([request["stride"]] * 2, [height // 2, width // 2], [1, 1]),
        images[3] // before,
    )
    if request["kind"] == "conv":
        return partial(torch.conv2d, x, w, None, *window, groups)
    wanted = [request["kind"] == "convinputgrad", request["kind"] == "convfiltergrad", False]
    backward = torch.ops.aten.convolution_backward
    return partial(backward, grad, x, w, None, *window, False, [0, 0], groups, wanted)


def main():
    threads = int(sys.argv[1])
    if threads:
        torch.set_num_threads(threads)
        device, wait, count = "cpu", lambda: None, 1
    elif torch.accelerator.is_available():
        device, wait = torch.accelerator.current_accelerator(), torch.accelerator.synchronize
        count = CARD_LAUNCHES
    else:
        return
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    print(device, flush=True)
    for line in sys.stdin:
        launch, times = launcher(json.loads(line), device), []
        launch()
        wait()
        while sum(times) < BURST_SECONDS:
            start = time.perf_counter()
            for _ in range(count):
                launch()
            wait()
            times.append(time.perf_counter() - start)
        print(min(times) / count, flush=True)


if __name__ == "__main__":
    main()
