"""Layers. The classes follow Keras 3, and functions such as `dense` follow TensorFlow 1."""

from dataflow.api.namespaces import publish_stub

publish_stub(__name__)
