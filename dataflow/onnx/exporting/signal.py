"""The rule for Fourier transforms. ONNX's DFT takes [rows, length, parts]."""

from __future__ import annotations

import math

import numpy as np

from dataflow.onnx.exporting.movement import sliced
from dataflow.onnx.exporting.table import rule
from dataflow.onnx.exporting.writer import Value, Writer
from dataflow.primitives.movement import WHOLE
from dataflow.signal.fourier import Fourier


@rule(Fourier)
def _fourier(w: Writer, transform: Fourier, x: Value) -> Value:
    is_real, length = transform.direction == "from_real", w.value(transform.length)
    is_inverse = transform.direction in ("backward", "to_real")
    leading = x.sizes[: -1 if is_real else -2]
    rows = x.reshaped([math.prod(leading), 1 if is_real else 2, x.sizes[-1]]).transposed(0, 2, 1)
    # In float32, onnxruntime keeps about four digits at lengths that are not powers of two.
    rows = rows.cast(np.float64)
    result = w("DFT", rows, length, w.value(1), inverse=int(is_inverse), onesided=int(is_real))
    # ONNX divides an inverse by its length.
    result = (result * length.cast(np.float64) if is_inverse else result).transposed(0, 2, 1)
    if transform.direction == "to_real":
        return sliced(result, [WHOLE, (0, 1, 1)]).reshaped([*leading, length])
    return result.reshaped([*leading, 2, length / 2 + 1 if is_real else length])
