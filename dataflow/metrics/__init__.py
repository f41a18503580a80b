"""Metrics: streaming functions for a Session, and classes for `Model.compile`."""

from dataflow.api.namespaces import publish_stub

publish_stub(__name__)
