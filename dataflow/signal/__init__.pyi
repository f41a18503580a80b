from .spectra import (
    frame as frame,
    hamming_window as hamming_window,
    hann_window as hann_window,
    inverse_stft as inverse_stft,
    inverse_stft_window_fn as inverse_stft_window_fn,
    linear_to_mel_weight_matrix as linear_to_mel_weight_matrix,
    mfccs_from_log_mel_spectrograms as mfccs_from_log_mel_spectrograms,
    overlap_and_add as overlap_and_add,
    stft as stft,
)
from .transforms import (
    fft as fft,
    fft2d as fft2d,
    ifft as ifft,
    ifft2d as ifft2d,
    irfft as irfft,
    irfft2d as irfft2d,
    rfft as rfft,
    rfft2d as rfft2d,
)
