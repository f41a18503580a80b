"""Neural-network ops."""

from dataflow.api.namespaces import publish_stub

publish_stub(__name__)
