"""The environment variables that say which GPUs a process sees. Ray must not change them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeAlias

import psutil

Masks: TypeAlias = tuple[tuple[str, str], ...]

_NAME = re.compile(
    r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|ZE_FLAT_DEVICE_HIERARCHY|ONEAPI_DEVICE_SELECTOR|RUSTICL_ENABLE"
)
# Ray's switch for hiding every GPU from an actor that asked for none, as ours do.
RAY_HIDES = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"


def of(environment: Mapping[str, str]) -> Masks:
    return tuple(sorted(item for item in environment.items() if _NAME.fullmatch(item[0])))


def for_ray() -> dict[str, str]:
    """What must be added to the environment for Ray to be imported on a host with AMD's GPUs.

    It refuses ROCR_VISIBLE_DEVICES alone. HIP's mask counts within that one, so this hides nothing.
    """
    if "ROCR_VISIBLE_DEVICES" not in os.environ or "HIP_VISIBLE_DEVICES" in os.environ:
        return {}
    gpus = [gpu for gpu in os.environ["ROCR_VISIBLE_DEVICES"].split(",") if gpu]
    return {"HIP_VISIBLE_DEVICES": ",".join(map(str, range(len(gpus))))}


def adopt(masks: Masks | None) -> None:
    """In a new actor: take these, or with None those of its host, in place of any that Ray set."""
    if masks is None and RAY_HIDES in os.environ:
        with suppress(psutil.Error, KeyError):
            masks = of(psutil.Process(int(os.environ["RAY_RAYLET_PID"])).environ())
    if masks is not None:
        for name, _ in of(os.environ):
            del os.environ[name]
        os.environ.update(masks)
