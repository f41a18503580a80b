"""PyTorch: DDP over gloo with a process on each core, fused Adam and channels-last images.

With no arguments it is one process with two threads. Batch statistics are each replica's own,
since SyncBatchNorm needs a GPU.
"""

from __future__ import annotations

import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from benchmarks.training import workloads
from benchmarks.training.trainers import Step, Trainer
from benchmarks.training.workloads import NORM_EPSILON, NORM_MOMENTUM, Workload, is_trained


class Network(nn.Module):
    """Its images are [batch, channels, height, width], with the channels last in memory."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__()
        self.workload, self.w = workload, {}
        for name, array in workload.arrays().items():
            if array.ndim == 4:
                value = torch.tensor(array, device=device).permute(3, 2, 0, 1)
                value = value.clone(memory_format=torch.channels_last)
            else:
                value = torch.tensor(
                    array.T.copy() if name.endswith(".kernel") else array, device=device
                )
            self.w[name] = nn.Parameter(value) if is_trained(name) else value
        self.trained = nn.ParameterList(x for name, x in self.w.items() if is_trained(name))

    def forward(self, x):
        return self.workload.logits(self, x.permute(0, 3, 1, 2) if x.ndim == 4 else x)

    def dense(self, x, name):
        return F.linear(x, self.w[f"{name}.kernel"], self.w[f"{name}.bias"])

    def conv(self, x, name, stride=1):
        filters = self.w[f"{name}.kernel"]
        padding = max(filters.shape[-1] - 1 - (x.shape[-1] - 1) % stride, 0)
        if padding % 2:
            x = F.pad(x, (0, 1, 0, 1))
        return F.conv2d(x, filters, self.w.get(f"{name}.bias"), stride, padding // 2)

    def batch_norm(self, x, name):
        arrays = (self.w[f"{name}.{part}"] for part in ("mean", "variance", "scale", "offset"))
        return F.batch_norm(x, *arrays, True, 1 - NORM_MOMENTUM, NORM_EPSILON)

    def layer_norm(self, x, name):
        scale, offset = self.w[f"{name}.scale"], self.w[f"{name}.offset"]
        return F.layer_norm(x, scale.shape, scale, offset, NORM_EPSILON)

    def embed(self, tokens, name):
        return F.embedding(tokens, self.w[f"{name}.table"]) + self.w[f"{name}.positions"]

    def attend(self, q, k, v, heads):
        split = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*split).transpose(1, 2).flatten(2)

    def relu(self, x):
        return F.relu(x, inplace=True)

    def gelu(self, x):
        return F.gelu(x, approximate="tanh")

    def max_pool(self, x):
        return F.max_pool2d(x, 2)

    def flatten(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)

    def mean(self, x, axes):
        if x.ndim == 4:
            return F.adaptive_avg_pool2d(x, 1).flatten(1)
        return x.mean(axes)


def build(
    workload: Workload, device: str = "cpu", autocast: bool = False, compiled: bool = False
) -> Step:
    """Batches start in the host's memory, pinned if they go to a GPU, as a DataLoader's do."""
    network, rank, replicas = Network(workload, device), 0, 1
    if dist.is_initialized():
        rank, replicas = dist.get_rank(), dist.get_world_size()
        network = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(
        network.parameters(), workload.learning_rate, eps=workloads.ADAM_EPSILON, fused=True
    )
    batches = [
        [torch.from_numpy(array).chunk(replicas)[rank] for array in batch]
        for batch in workload.batches()
    ]
    if device != "cpu":
        batches = [[x.pin_memory() for x in batch] for batch in batches]

    def loss_of(x, labels):
        return F.cross_entropy(network(x), labels)

    if autocast:
        loss_of = torch.autocast(torch.device(device).type, torch.bfloat16)(loss_of)
    if compiled:
        loss_of = torch.compile(loss_of)

    def step(number: int) -> float:
        x, labels = (x.to(device, non_blocking=True) for x in batches[number % len(batches)])
        optimizer.zero_grad()
        loss = loss_of(x, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def peak_bytes(workload: Workload) -> int:
    """The most that its allocator has out at once in a steady step. Batches are not counted.

    DDP builds its buckets again in the second step, and holds both sets for a moment.
    """
    with torch.profiler.profile(profile_memory=True) as profile:
        step = build(workload)
        for number in range(2):
            step(number)
        with torch.profiler.record_function("steady"):
            step(2)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    (start,) = (event.start_ns() for event in events if event.name() == "steady")
    changes = [event for event in events if event.name() == "[memory]"]
    totals = itertools.accumulate(event.nbytes() for event in changes)
    return max(x for x, event in zip(totals, changes, strict=True) if event.start_ns() >= start)


if __name__ == "__main__":
    if sys.argv[1:]:
        rendezvous, rank, core = sys.argv[1:]
        os.sched_setaffinity(0, {int(core)})
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=rendezvous, rank=int(rank), world_size=2)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    Trainer(build, peak_bytes).serve()
    if dist.is_initialized():
        dist.destroy_process_group()
