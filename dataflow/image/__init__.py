"""Images: [height, width, channels], or a batch of such."""

from dataflow.api.namespaces import publish_stub

publish_stub(__name__)
