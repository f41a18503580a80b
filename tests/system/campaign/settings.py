"""Seeded devices, strategies and transports, and Sessions on them."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

import dataflow as df
from placement.topology import DriverCosts, Link, Rates, Topology
from workers.planning.topology import nominal
from workers.session import LocalSession

# For each sort of case, its drivers. None is the default one. "ray" uses `df.Session`.
SORTS = {
    "numpy": ("numpy",),
    "opencl": (None,),
    "intel": ("intel",),
    "pocl": ("pocl",),
    "ray": ("numpy",),
    "mixed": ("intel", "pocl", "numpy"),
}
_SWITCHES = (
    "buckets", "buffer_reuse", "coalescing", "fusion", "generic_sizes", "grouping",
    "held_values", "in_place", "overlap", "reduce_ring", "reduce_scatter", "reduce_tree",
    "row_fusion", "simplify", "unroll", "zero_copy", "symbolic_sizes", "relays", "product_pieces",
    "loop_sums", "worker_control", "lookahead", "regathering", "slot_reuse",
)  # fmt: skip
_THRESHOLDS = (
    "dataflow.lowering.segment.LARGEST_FETCHED",
    "placement.sharding.ownership._LEAST_PIECE_BYTES",
    "placement.sharding.folding.fold.LEAST_NODES_SPARED",
    "placement.sharding.folding.fold._LEAST_CUT_BYTES",
    "placement.strategies.servers.allotment.SHARDED_FROM_BYTES",
)


@dataclass(frozen=True)
class Setting:
    drivers: tuple
    strategy: object
    # None where the workers are threads.
    transport: str | None
    # Of the steps, those with a pin or a hint.
    asking_share: float
    # Of the memory that the training step would like, what each device has.
    memory_share: float | None
    as_gpus: bool
    # The planner is told that the devices are slow and unlike, so that it spreads even small work.
    seem_slow: bool
    disabled: tuple
    # Small tensors are sharded, and kept on devices between segments, as large ones are.
    seem_large: bool

    @classmethod
    def drawn(cls, sort, seed):
        rng = np.random.default_rng([seed, 0])

        def pick(*options):
            return options[rng.integers(len(options))]

        count = pick(1, 2, 2, 3, 3, 4, 5) if sort == "numpy" else pick(1, 2, 2, 3)
        drivers = tuple(pick(*SORTS[sort]) for _ in range(count))
        weights = (rng.integers(4, size=count) + np.eye(count)[seed % count]).tolist()
        mirrored = df.distribute.MirroredStrategy(
            shares=pick("even", "auto", weights),
            microbatches=pick(1, 1, 2, 3),
            shard_optimizer=pick(False, True),
        )
        strategies = [None, None, mirrored, mirrored, df.distribute.AutoStrategy()]
        if count > 1:
            servers = pick(1, count - 1)
            strategies += [
                df.distribute.PipelineStrategy(microbatches=pick(1, 2, 4)),
                df.distribute.ParameterServerStrategy(servers=servers),
            ]
        # A stream of their own, so that a new switch changes nothing else.
        switches, share_off = np.random.default_rng([seed, 1]), 0.15 * (seed % 3 == 0)
        strategy = pick(*strategies)
        if seed % 4 == 1:
            lanes = [k for k in range(1, count + 1) if count % k == 0]
            others = np.random.default_rng([seed, 2])
            strategy = df.distribute.ShardedStrategy(
                shares=("even", "auto", weights)[others.integers(3)],
                tensor_parallel=int(others.choice(lanes)),
                microbatches=int(others.choice([1, 1, 2, 3])),
            )
        return cls(
            drivers,
            strategy,
            pick("auto", "ray") if sort == "ray" else None,
            pick(0, 0, 0.15, 0.6),
            pick(None, None, None, rng.uniform(0.6, 1)),
            "numpy" not in SORTS[sort] and pick(False, False, True),
            pick(False, True),
            tuple(x for x in _SWITCHES if switches.random() < share_off),
            pick(False, True),
        )

    @property
    def names(self):
        return [f"{'GPU' if self.as_gpus else 'CPU'}:{n}" for n in range(len(self.drivers))]

    @contextmanager
    def environment(self):
        """A context for opening and using the Session."""
        disabled = [os.environ.get("DATAFLOW_DISABLE", ""), *self.disabled]
        changes = {"DATAFLOW_DISABLE": ",".join(filter(None, disabled))}
        if self.as_gpus:
            changes["DATAFLOW_SIMULATED_GPUS"] = str(len(self.drivers))
        topology = _slow_and_unlike if self.seem_slow else nominal
        with mock.patch.dict(os.environ, changes), ExitStack() as patches:
            patches.enter_context(mock.patch("workers.config.nominal", topology))
            for threshold in _THRESHOLDS if self.seem_large else ():
                patches.enter_context(mock.patch(threshold, 32))
            yield

    def open(self, memory_limit=None):
        kind = "GPU" if self.as_gpus else "CPU"
        devices = [
            df.LogicalDevice(kind, driver=x, memory_limit=memory_limit) for x in self.drivers
        ]
        session = df.Session if self.transport else LocalSession
        return session(
            devices=devices,
            strategy=self.strategy,
            transport=self.transport or "auto",
            deterministic=True,
            timeout=300,
        )


def _slow_and_unlike(bindings):
    devices = [
        replace(
            binding.device,
            rates=Rates().times(1e-3 / (1 + number % 2)),
            processors=frozenset(),
            model=f"model {number // 2}",
        )
        for number, binding in enumerate(bindings)
    ]
    return Topology(tuple(devices), Link(1e-6, 1e9, 1e-6), driver=DriverCosts(1e-6, 1e-6))
