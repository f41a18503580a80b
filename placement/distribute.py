"""Strategies that spread training over devices: `df.distribute`."""

from typing import NoReturn

from dataflow import missing
from placement.strategies.auto import AutoStrategy
from placement.strategies.base import Strategy
from placement.strategies.mirrored import MirroredStrategy
from placement.strategies.pipelined import PipelineStrategy
from placement.strategies.servers.strategy import ParameterServerStrategy

__all__ = [
    "AutoStrategy",
    "MirroredStrategy",
    "ParameterServerStrategy",
    "PipelineStrategy",
    "Strategy",
]


def __getattr__(name: str) -> NoReturn:
    missing.refuse(__name__, name)
