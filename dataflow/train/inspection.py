"""What a folder's checkpoints hold, without a graph."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dataflow.errors import NotFoundError
from dataflow.train import checkpoints


@dataclass(frozen=True)
class CheckpointState:
    """The paths of a folder's newest checkpoint and, oldest first, of all."""

    model_checkpoint_path: str
    all_model_checkpoint_paths: list[str]


def get_checkpoint_state(checkpoint_dir: str | os.PathLike[str]) -> CheckpointState | None:
    """A folder's `model_checkpoint_path` and `all_model_checkpoint_paths`, or else None."""
    paths = checkpoints.listed(Path(checkpoint_dir))
    return CheckpointState(paths[-1], paths) if paths else None


def list_variables(ckpt_dir_or_file: str | os.PathLike[str]) -> list[tuple[str, list[int]]]:
    """The name and shape of each variable in a checkpoint, or in a folder's newest."""
    with checkpoints.opened(_checkpoint(ckpt_dir_or_file)) as checkpoint:
        return [(name, list(checkpoint.shape(name))) for name in sorted(checkpoint.names)]


def load_variable(ckpt_dir_or_file: str | os.PathLike[str], name: str) -> np.ndarray:
    """One variable's value in a checkpoint, or in a folder's newest."""
    path, name = _checkpoint(ckpt_dir_or_file), name.removesuffix(":0")
    with checkpoints.opened(path) as checkpoint:
        if name in checkpoint.names:
            return checkpoint.tensor(name)
    raise NotFoundError(f"{path} holds no {name!r}. df.train.list_variables names all it has.")


def _checkpoint(given: str | os.PathLike[str]) -> Path:
    if not os.path.isdir(given):
        return Path(given)
    if newest := checkpoints.latest_checkpoint(given):
        return Path(newest)
    raise NotFoundError(f"There is no checkpoint in {given}.")
