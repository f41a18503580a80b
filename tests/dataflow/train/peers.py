"""Runs one program here and on TensorFlow."""

import numpy as np

import dataflow as df
from dataflow.support import nest
from tests.dataflow.oracle import Oracle
from tests.dataflow.rows.row import tensorflow


def on_both(program, tolerance=2e-5):
    """`program(module, run)` must give the same nested values on each."""
    with df.Graph().as_default():
        ours = program(df, Oracle().run)
    tf = tensorflow()
    with tf.Graph().as_default(), tf.Session() as session:
        theirs = program(tf, session.run)
    assert_close(ours, theirs, tolerance)


def assert_close(ours, theirs, tolerance=2e-5):
    for a, b in zip(nest.flatten(ours), nest.flatten(theirs), strict=True):
        if isinstance(a, str):
            assert a == b
        else:
            assert np.shape(a) == np.shape(b)
            np.testing.assert_allclose(a, np.asarray(b), rtol=tolerance, atol=tolerance)


def keras_module():
    import keras

    return keras
