"""Input pipelines, as in tf.data."""

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish

if TYPE_CHECKING:
    from dataflow.data import experimental
    from dataflow.data.arguments import AUTOTUNE
    from dataflow.data.dataset import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Dataset
    from dataflow.data.iterators import (
        Iterator,
        get_output_shapes,
        get_output_types,
        make_initializable_iterator,
        make_one_shot_iterator,
    )
    from dataflow.data.lines import TextLineDataset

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

publish(__name__)
