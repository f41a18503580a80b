"""A sharded Llama's step, beside PyTorch's FSDP2 in two processes on the same two cores.

    python -m benchmarks.sharding
    python -m benchmarks.sharding --systems fsdp2 sharded tensor --rows 4 --precision bfloat16

Both clip by the global norm and take an AdamW step, from the same weights and data, and their
losses must agree. `tensor` is `tensor_parallel=2`. Memory is the peak of the proportional set size
over all of a system's processes, in its steady steps. FSDP2 uses gloo, on loopback alone.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TARGET = "Target: 2× FSDP2's speed, in no more memory"
_WARM_STEPS = 2


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add(
        "--systems", nargs="+", choices=("fsdp2", "sharded", "tensor"), default=["fsdp2", "sharded"]
    )
    add("--layers", type=int, default=8)
    add("--width", type=int, default=768)
    add("--words", type=int, default=16000)
    add("--rows", type=int, default=4, help="of the whole batch, which must be even")
    add("--length", type=int, default=256)
    add("--precision", choices=("float32", "bfloat16"), default="float32")
    add("--driver", default="pocl")
    add("--steps", type=int, default=4)
    add("--serve", nargs=3, metavar=("SYSTEM", "RANK", "FOLDER"), help=argparse.SUPPRESS)
    return parser.parse_args()


def serve(options: argparse.Namespace) -> None:
    """One process of a system. The first reports each step in a line."""
    import torch
    import transformers

    system, rank, folder = options.serve[0], int(options.serve[1]), Path(options.serve[2])
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=options.width,
        intermediate_size=options.width * 8 // 3,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // 64,
        vocab_size=options.words,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).train()
    shape = _WARM_STEPS + options.steps, options.rows, options.length
    batches, is_mixed = torch.randint(options.words, shape), options.precision == "bfloat16"
    if system == "fsdp2":
        _fully_shard(model, rank, folder, is_mixed)
        batches = batches.chunk(2, 1)[rank]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(tokens):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    if system != "fsdp2":
        import dataflow as df

        step = df.torch.function(
            step,
            devices=[df.LogicalDevice("CPU", driver=options.driver, cores=1)] * 2,
            strategy=df.distribute.ShardedStrategy(tensor_parallel=1 + (system == "tensor")),
            precision=options.precision,
        )
    for tokens in batches:
        began = time.perf_counter()
        loss = step(tokens.contiguous())
        if system == "fsdp2":
            torch.distributed.all_reduce(loss := loss / 2)
        if not rank:
            print(json.dumps([loss.item(), time.perf_counter() - began]), flush=True)
    if system == "fsdp2":
        torch.distributed.destroy_process_group()


def _fully_shard(model, rank: int, folder: Path, is_mixed: bool) -> None:
    import torch
    from torch.distributed import device_mesh, fsdp

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank : rank + 1])
    torch.set_num_threads(1)
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    mesh = device_mesh.init_device_mesh("cpu", (2,))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if is_mixed else None, torch.float32)
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)


def bytes_held(processes: list[subprocess.Popen]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            total += sum(x.memory_full_info().pss for x in (root, *root.children(recursive=True)))
    return total


def measure(system: str, options: argparse.Namespace) -> tuple[list[float], float, int]:
    """The losses, the median step and the peak memory. Weighing takes time, so it has a step."""
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile("r") as log:
        command = [sys.executable, "-m", "benchmarks.sharding", *sys.argv[1:], "--serve", system]
        with open(log.name, "w") as output:
            processes = [
                subprocess.Popen([*command, str(rank), folder], stdout=output)
                for rank in range(2 if system == "fsdp2" else 1)
            ]
        steps, peak = [], 0
        try:
            while any(x.poll() is None for x in processes) and not any(x.poll() for x in processes):
                steps += map(json.loads, log.readlines())
                if len(steps) == _WARM_STEPS - 1:
                    peak = max(peak, bytes_held(processes))
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
        if any(process.wait() for process in processes):
            sys.exit(f"{system} failed.")
        losses, seconds = zip(*steps, *map(json.loads, log.readlines()), strict=True)
    return list(losses), statistics.median(seconds[_WARM_STEPS:]), peak


def main() -> None:
    options = parse()
    if options.serve:
        serve(options)
        return
    if len(cores := sorted(os.sched_getaffinity(0))) < 2 or options.rows % 2:
        sys.exit("It needs two cores, and an even number of rows.")
    os.sched_setaffinity(0, cores[:2])
    first, tolerance = None, 1e-4 if options.precision == "float32" else 1e-2
    for system in options.systems:
        losses, seconds, peak = found = measure(system, options)
        expected, their_seconds, their_peak = first = first or found
        if any(abs(a - b) > tolerance * b for a, b in zip(losses, expected, strict=True)):
            sys.exit(f"The losses differ: {losses} and {expected}.")
        print(
            f"{system:8} {seconds * 1e3:6.0f} ms a step, {their_seconds / seconds:.2f}× the speed; "
            f"{peak / 2**20:6.0f} MiB, {peak / their_peak:.2f}× the memory",
            flush=True,
        )
    print(TARGET)


if __name__ == "__main__":
    main()
