"""Input pipelines: `df.data`."""

from types import SimpleNamespace
from typing import Any

from dataflow.data.dataset import (
    AUTOTUNE,
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Dataset,
    TextLineDataset,
)
from dataflow.data.iterators import Iterator

# Where older scripts look for it.
experimental = SimpleNamespace(AUTOTUNE=AUTOTUNE)


def make_one_shot_iterator(dataset: Dataset) -> Iterator:
    """An iterator whose `get_next` gives the dataset's elements as tensors."""
    return dataset.make_one_shot_iterator()


def make_initializable_iterator(dataset: Dataset) -> Iterator:
    """The same. Every iterator has an `initializer`, and none needs it run unless it is fed."""
    return dataset.make_one_shot_iterator()


def get_output_types(dataset: Dataset) -> Any:
    """The element type of each component."""
    return dataset.output_types


def get_output_shapes(dataset: Dataset) -> Any:
    """The shape of each component."""
    return dataset.output_shapes


__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "Dataset",
    "Iterator",
    "TextLineDataset",
    "experimental",
    "get_output_shapes",
    "get_output_types",
    "make_initializable_iterator",
    "make_one_shot_iterator",
]
