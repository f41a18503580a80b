"""The plan of a PyTorch step, beside that of the same model and optimiser built as a graph.

python -m benchmarks.torch_plans                 # kernels and predicted times
python -m benchmarks.torch_plans --run resnet    # measured times too, for one workload
"""

import argparse
import functools
import itertools

import torch
import torch.nn.functional as F

import dataflow as df
from benchmarks.overheads import median_seconds
from benchmarks.training import on_dataflow, on_pytorch
from benchmarks.training.workloads import ADAM_EPSILON, WORKLOADS
from placement.schedule.program import Launch


def pytorch_step(workload, **options):
    """The decorated step, and a batch for it."""
    network = on_pytorch.Network(workload, "cpu")
    optimizer = torch.optim.Adam(network.parameters(), workload.learning_rate, eps=ADAM_EPSILON)

    @df.torch.function(**options)
    def step(x, labels):
        loss = F.cross_entropy(network(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, list(map(torch.from_numpy, workload.batches()[0]))


def kernels(plan):
    steps = itertools.chain(*(program.steps for program in plan._schedule.programs))
    return [step for step in steps if isinstance(step, Launch)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "cnn", "transformer", "resnet"])
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--run", action="store_true", help="also time the steps")
    arguments = parser.parse_args()
    strategy = df.distribute.MirroredStrategy() if arguments.devices > 1 else None
    options = {"devices": arguments.devices, "strategy": strategy}
    print(f"{'':24}{'Kernels':>8}{'Transfers':>11}{'Predicted, ms':>15}{'Measured, ms':>14}")
    for name in arguments.workloads:
        graph, fetches, (feeds, *_) = on_dataflow.model(WORKLOADS[name])
        step, batch = pytorch_step(WORKLOADS[name], **options)
        with df.Session(graph=graph, **options) as session:
            plans = {"graph": session.plan(fetches, feeds), "PyTorch": step.plan(*batch)}
            actions = (
                functools.partial(session.run, fetches, feeds),
                functools.partial(step, *batch),
            )
            seconds = (
                median_seconds(dict(zip(plans, actions, strict=True))) if arguments.run else {}
            )
        for way, plan in plans.items():
            counts = f"{len(kernels(plan)):8}{len(plan.transfers):11}"
            measured = f"{1e3 * seconds[way]:14.2f}" if seconds else ""
            print(f"{f'{name}, {way}':24}{counts}{1e3 * plan.predicted_seconds:15.2f}{measured}")
        step.session.close()


if __name__ == "__main__":
    main()
