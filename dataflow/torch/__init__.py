"""PyTorch steps and models, run on any devices."""

from dataflow.api.namespaces import publish_stub

publish_stub(__name__)
