"""Finds the IDX files of MNIST or Fashion-MNIST in a folder."""

import re
from pathlib import Path

import numpy as np

import dataflow as df


def load(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of one part: "train" or "t10k"."""
    dataset = df.data.Dataset.from_idx(_find(folder, part, "images"), _find(folder, part, "labels"))
    ranks = [spec.shape.rank for spec in dataset.element_spec]
    if ranks != [2, 0] or not len(dataset):
        raise ValueError(f"The {part} files in {folder} hold no grey images with labels.")
    return next(iter(dataset.batch(len(dataset))))


def _find(folder: Path, part: str, kind: str) -> Path:
    name = re.compile(rf"{part}-{kind}[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE)
    # Some archives unpack each file into a folder of its own name.
    candidates = sorted(folder.glob("*")) + sorted(folder.glob("*-ubyte/*"))
    for path in candidates:
        if name.fullmatch(path.name) and path.is_file():
            return path
    raise ValueError(f"{folder} has no {part}-{kind}-idx*-ubyte file, gzipped or not.")
