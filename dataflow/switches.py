"""Off switches for optimisations, to bisect a wrong result, and the debug switch.

DATAFLOW_DISABLE=fusion,simplify python train.py
DATAFLOW_DEBUG=plan,source python train.py
"""

import os


def enabled(optimisation: str) -> bool:
    return optimisation not in _listed("DATAFLOW_DISABLE")


def debugging(topic: str) -> bool:
    return not _listed("DATAFLOW_DEBUG").isdisjoint((topic, "all"))


def _listed(variable: str) -> set[str]:
    return {word.strip() for word in os.environ.get(variable, "").split(",")}
