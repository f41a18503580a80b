"""Strategies that spread training over devices: `df.distribute`."""

from dataflow.api.namespaces import publish
from placement.strategies.auto.search import AutoStrategy
from placement.strategies.base import Strategy
from placement.strategies.mirrored import MirroredStrategy
from placement.strategies.pipelined import PipelineStrategy
from placement.strategies.servers.strategy import ParameterServerStrategy
from placement.strategies.sharded import ShardedStrategy

__all__ = [
    "AutoStrategy",
    "MirroredStrategy",
    "ParameterServerStrategy",
    "PipelineStrategy",
    "ShardedStrategy",
    "Strategy",
]

publish(__name__)
