"""Top-level names of `df`: images, signals, files, checks and saved models."""

from dataflow import debugging, image, io, saved_model, signal
from dataflow.debugging import (
    Assert,
    Print,
    assert_equal,
    assert_greater,
    assert_greater_equal,
    assert_less,
    assert_less_equal,
    assert_near,
    assert_negative,
    assert_non_negative,
    assert_non_positive,
    assert_none_equal,
    assert_positive,
    assert_rank,
    assert_rank_at_least,
    check_numerics,
    print,
)
from dataflow.debugging import assert_all_finite as verify_tensor_all_finite
from dataflow.image import random_crop
from dataflow.io import read_file, write_file
from dataflow.ops.pairs import angle, complex, conj, imag, real
from dataflow.signal import fft, fft2d, ifft, ifft2d

__all__ = [
    "Assert",
    "Print",
    "angle",
    "assert_equal",
    "assert_greater",
    "assert_greater_equal",
    "assert_less",
    "assert_less_equal",
    "assert_near",
    "assert_negative",
    "assert_non_negative",
    "assert_non_positive",
    "assert_none_equal",
    "assert_positive",
    "assert_rank",
    "assert_rank_at_least",
    "check_numerics",
    "complex",
    "conj",
    "debugging",
    "fft",
    "fft2d",
    "ifft",
    "ifft2d",
    "imag",
    "image",
    "io",
    "print",
    "random_crop",
    "read_file",
    "real",
    "saved_model",
    "signal",
    "verify_tensor_all_finite",
    "write_file",
]
