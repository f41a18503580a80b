"""Strategies that spread training over devices: `df.distribute`."""

from placement.strategies.auto import AutoStrategy
from placement.strategies.base import Strategy
from placement.strategies.mirrored import MirroredStrategy
from placement.strategies.pipelined import PipelineStrategy

__all__ = ["AutoStrategy", "MirroredStrategy", "PipelineStrategy", "Strategy"]
