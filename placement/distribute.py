"""Strategies that spread training over devices: `df.distribute`."""

from placement.strategies.base import Strategy
from placement.strategies.mirrored import MirroredStrategy

__all__ = ["MirroredStrategy", "Strategy"]
