"""Optimisers, learning-rate schedules, moving averages and checkpoints."""

from dataflow.api.namespaces import publish_stub

publish_stub(__name__)
