"""Losses: TensorFlow 1's functions for a Session, and Keras's classes for `Model.compile`.

A function's `weights` is one number, or has the losses' rank and broadcasts to their shape. Its
result joins `loss_collection`, unless that is None.
"""

from dataflow.api.namespaces import publish_stub

publish_stub(__name__)
