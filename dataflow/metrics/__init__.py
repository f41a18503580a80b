"""Metrics: streaming functions for a Session, and classes for `Model.compile`."""

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish

if TYPE_CHECKING:
    from dataflow.metrics.measures import (
        AUC,
        BinaryAccuracy,
        CategoricalAccuracy,
        MeanAbsoluteError,
        MeanMetricWrapper,
        MeanSquaredError,
        Metric,
        Precision,
        Recall,
        RootMeanSquaredError,
        SparseCategoricalAccuracy,
        SparseTopKCategoricalAccuracy,
        TopKCategoricalAccuracy,
    )
    from dataflow.metrics.streaming import (
        accuracy,
        auc,
        false_negatives,
        false_positives,
        mean,
        mean_absolute_error,
        mean_squared_error,
        precision,
        recall,
        root_mean_squared_error,
        true_negatives,
        true_positives,
    )

__all__ = [
    "AUC",
    "BinaryAccuracy",
    "CategoricalAccuracy",
    "MeanAbsoluteError",
    "MeanMetricWrapper",
    "MeanSquaredError",
    "Metric",
    "Precision",
    "Recall",
    "RootMeanSquaredError",
    "SparseCategoricalAccuracy",
    "SparseTopKCategoricalAccuracy",
    "TopKCategoricalAccuracy",
    "accuracy",
    "auc",
    "false_negatives",
    "false_positives",
    "mean",
    "mean_absolute_error",
    "mean_squared_error",
    "precision",
    "recall",
    "root_mean_squared_error",
    "true_negatives",
    "true_positives",
]

publish(__name__)
