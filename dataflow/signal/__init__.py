"""Fourier transforms and spectrograms."""

from dataflow.api.namespaces import publish_stub

publish_stub(__name__)
