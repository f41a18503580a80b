"""Linear algebra. A tensor's last two axes are its matrices, and the others a batch."""

from dataflow.api.namespaces import publish_stub

publish_stub(__name__)
