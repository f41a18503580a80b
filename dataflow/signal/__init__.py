"""Fourier transforms and spectrograms."""

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish

if TYPE_CHECKING:
    from dataflow.signal.spectra import (
        frame,
        hamming_window,
        hann_window,
        inverse_stft,
        inverse_stft_window_fn,
        linear_to_mel_weight_matrix,
        mfccs_from_log_mel_spectrograms,
        overlap_and_add,
        stft,
    )
    from dataflow.signal.transforms import fft, fft2d, ifft, ifft2d, irfft, irfft2d, rfft, rfft2d

__all__ = [
    "fft",
    "fft2d",
    "frame",
    "hamming_window",
    "hann_window",
    "ifft",
    "ifft2d",
    "inverse_stft",
    "inverse_stft_window_fn",
    "irfft",
    "irfft2d",
    "linear_to_mel_weight_matrix",
    "mfccs_from_log_mel_spectrograms",
    "overlap_and_add",
    "rfft",
    "rfft2d",
    "stft",
]

publish(__name__)
