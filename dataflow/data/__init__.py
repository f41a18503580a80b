"""Input pipelines, as in tf.data."""

from dataflow.api.namespaces import publish_stub

publish_stub(__name__)
