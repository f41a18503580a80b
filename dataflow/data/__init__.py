"""Input pipelines, as in tf.data."""

from typing import TYPE_CHECKING

from dataflow.namespaces import publish

if TYPE_CHECKING:
    from dataflow.data import experimental
    from dataflow.data.dataset import (
        AUTOTUNE,
        INFINITE_CARDINALITY,
        UNKNOWN_CARDINALITY,
        Dataset,
        TextLineDataset,
    )
    from dataflow.data.iterators import (
        Iterator,
        get_output_shapes,
        get_output_types,
        make_initializable_iterator,
        make_one_shot_iterator,
    )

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
