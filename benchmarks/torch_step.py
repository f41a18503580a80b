"""PyTorch's side of training_step.py: DDP over gloo on two one-core processes, with fused Adam."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from workloads import STEPS, WARM_UP, WORKLOADS, Workload


class Flatten(nn.Module):
    """In height, width, channel order, which is free for channels-last images."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def model(workload: Workload) -> nn.Module:
    layers: list[nn.Module] = []
    for number, (weights, _) in enumerate(workload.parameters()):
        if weights.ndim == 4:
            layer = nn.Conv2d(*weights.shape[2:], 3, padding=1)
            layers += [layer, nn.ReLU(inplace=True), nn.MaxPool2d(2)]
            initial = weights.transpose(3, 2, 0, 1)
        else:
            layer, initial = nn.Linear(*weights.shape), weights.T
            layers += [
                Flatten() if number == len(workload.channels) else nn.ReLU(inplace=True),
                layer,
            ]
        with torch.no_grad():
            layer.weight.copy_(torch.from_numpy(initial))
            layer.bias.zero_()
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def replica(rank: int, name: str, cores: list[int], rendezvous: str) -> None:
    os.sched_setaffinity(0, {cores[rank]})
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    workload = WORKLOADS[name]
    network = nn.parallel.DistributedDataParallel(model(workload), gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    batches = [
        (torch.from_numpy(x).chunk(2)[rank].permute(0, 3, 1, 2), torch.from_numpy(y).chunk(2)[rank])
        for x, y in workload.batches()
    ]
    losses, seconds = [], []
    for step in range(WARM_UP + STEPS):
        images, labels = batches[step % len(batches)]
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    both = torch.tensor(losses)
    dist.all_reduce(both)
    if rank == 0:
        print(json.dumps({"losses": (both / 2).tolist(), "seconds": seconds}))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = sys.argv[1], sorted(os.sched_getaffinity(0)), Path(folder, "store").as_uri()
        torch.multiprocessing.spawn(replica, arguments, nprocs=2)
