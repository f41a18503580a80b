"""Images, signals and complex numbers."""

import numpy as np

from tests.dataflow.rows.row import ITSELF, fixed, given, ints, named, real, row


def pixels(*shape):
    return ints(*shape, low=0, high=256, dtype=np.uint8)


def apart(m, *values):
    return [part for z in values for part in (m.real(z), m.imag(z))]


def resizes(name, sizes, rules):
    def build(m, x):
        return [getattr(m.image, name)(x, size, **rule) for size in sizes for rule in rules]

    return build


def conversions(m, small, floats):
    convert = m.image.convert_image_dtype
    wide = convert(small, m.uint16)
    return [
        *(convert(small, m.float32), wide, convert(wide + 255, m.uint8), convert(small, m.int8)),
        *(convert(floats, m.uint8, saturate=True), convert(floats, m.int16, saturate=True)),
    ]


def boxes(m, x):
    return [
        m.image.crop_to_bounding_box(x, 1, 2, 3, 2),
        m.image.pad_to_bounding_box(x, 1, 0, 7, 8),
        m.image.resize_with_crop_or_pad(x, 2, 9),
        m.image.resize_with_crop_or_pad(x[0], 8, 3),
        m.image.central_crop(x, 0.4),
    ]


def turns(m, x):
    flips = m.image.flip_left_right(x), m.image.flip_up_down(x[1]), m.image.transpose(x)
    return [*flips, *(m.image.rot90(x, k) for k in (-1, 0, 1, 2))]


def colours(m, x):
    grey = m.image.rgb_to_grayscale(x)
    adjusted = m.image.adjust_brightness(x, 0.1), m.image.per_image_standardization(x)
    return [grey, m.image.grayscale_to_rgb(grey), *adjusted]


def augmented(m, x):
    x = m.image.random_flip_up_down(m.image.random_flip_left_right(x, seed=1), seed=2)
    x = m.image.random_contrast(m.image.random_brightness(x, 0.2, seed=3), 0.5, 2, seed=4)
    return m.image.random_crop(x, [m.shape(x)[0], 3, 2, 3], seed=5)


def stretched(x):
    mean = x.mean((1, 2), keepdims=True)
    return (x - mean) * 1.5 + mean


def arithmetic(m, a, b):
    z, w = m.complex(a, b), m.complex(b[0] + 3, a[0])
    moved = m.transpose(m.concat([z, m.conj(z)], 0))[1:]
    results = z * w, z / w, z + w - 2j, -m.exp(z), m.square(z), moved, m.cast(a, z.dtype) * z
    results += m.linalg.adjoint(z), m.transpose(z, conjugate=True)
    return [*apart(m, *results), m.abs(z), m.angle(z)]


def complex_transforms(m, a, b):
    z, s = m.complex(a, b), m.signal
    return apart(m, s.fft(z), s.ifft(z), s.fft2d(z), s.ifft2d(z))


def real_transforms(m, x):
    s = m.signal
    return apart(m, s.rfft(x), s.rfft(x, [4]), s.rfft(x, [11]), s.rfft2d(x), s.rfft2d(x, [3, 8]))


def inverse_real_transforms(m, a, b):
    z, s = m.complex(a, b), m.signal
    return [s.irfft(z), s.irfft(z, [7]), s.irfft(z, [4]), s.irfft(z, [10]), s.irfft2d(z)]


def frames(m, x):
    s = m.signal
    return [
        s.frame(x, 4, 3),
        s.frame(x, 4, 3, pad_end=True, pad_value=2),
        s.frame(x, 2, 5, pad_end=True),
        s.frame(x, 2, 1, axis=0),
        s.frame(x, 20, 1),
        s.overlap_and_add(s.frame(x, 5, 2), 3),
    ]


def windows(m):
    kinds = m.signal.hann_window, m.signal.hamming_window
    found = [f(n, periodic) for f in kinds for n in (1, 2, 7, 8) for periodic in (True, False)]
    mel = m.signal.linear_to_mel_weight_matrix
    return [*found, m.signal.inverse_stft_window_fn(3)(8, m.float32), mel(), mel(5, 33, 16000, 0)]


def spectrogram(m, x):
    s = m.signal
    spectra = s.stft(x, 12, 5, pad_end=True)
    logs = m.log(m.abs(spectra) + 1)
    return [logs, s.inverse_stft(spectra, 12, 5), *apart(m, s.stft(x, 8, 4, 10, s.hamming_window))]


ALIGNED = [{}, {"align_corners": True}]
RULES = [*ALIGNED, {"half_pixel_centers": True}]
SIZES = [(7, 3), (1, 10)]
IMAGES = real(3, 5, 6, 2)

ROWS = [
    row("resize_bilinear", resizes("resize_bilinear", SIZES, RULES), IMAGES, their_orders=1),
    row("resize_nearest", resizes("resize_nearest_neighbor", SIZES, RULES), IMAGES, their_orders=1),
    row("resize_bicubic", resizes("resize_bicubic", SIZES, RULES), IMAGES, their_orders=0),
    row("resize_area", resizes("resize_area", [(7, 4), (2, 1)], ALIGNED), IMAGES, their_orders=0),
    row(
        "resize integers",
        lambda m, x: [
            m.image.resize(x, [4, 4], preserve_aspect_ratio=True),
            m.image.resize(x[0], m.shape(x)[1:3] * 2, m.image.ResizeMethod.NEAREST_NEIGHBOR),
        ],
        pixels(3, 5, 8, 3),
    ),
    row("convert_image_dtype", conversions, pixels(4, 5), given([0, 0.2, 0.999, 1, 1.5, -0.3])),
    row("boxes", boxes, IMAGES),
    row("turns", turns, IMAGES, their_orders=0),
    row("colours", colours, real(3, 4, 2, 3), their_orders=0),
    row("colours of integers", colours, pixels(3, 4, 2, 3)),
    named("image.adjust_contrast", real(3, 4, 2, 3), contrast_factor=1.5, against=stretched),
    row("augmented", augmented, real(5, 4, 4, 3), against=ITSELF),
    row("complex arithmetic", arithmetic, real(4, 3), real(4, 3), their_orders=1),
    row("fft", complex_transforms, real(3, 4, 5), real(3, 4, 5)),
    row("rfft", real_transforms, real(3, 4, 6), their_orders=0),
    row("irfft", inverse_real_transforms, real(3, 3, 4), real(3, 3, 4), their_orders=0),
    row(
        "long transforms",
        lambda m, x: [*apart(m, z := m.signal.rfft(x), m.signal.ifft(z)), m.signal.irfft(z * z)],
        real(3, 600),
        their_orders=0,
    ),
    row("frames", frames, real(3, 11), their_orders=0),
    row("windows", windows),
    row("spectrogram", spectrogram, real(3, 30), their_orders=0),
    named("signal.mfccs_from_log_mel_spectrograms", fixed(real(2, 3, 7)), their_orders=0),
    named("check_numerics", real(4, 3), message="x"),
]

_ASSERTS = """
    all_finite equal greater greater_equal less less_equal near negative non_negative non_positive
    none_equal positive rank rank_at_least
"""
ELSEWHERE = {
    "tests/dataflow/ops/test_debugging.py": [
        *("Assert", "Print", "print"),
        *(f"debugging.assert_{name}" for name in _ASSERTS.split()),
    ],
    "tests/dataflow/ops/test_images.py": [
        *("read_file", "write_file", "io.decode_image", "io.decode_jpeg", "io.decode_png"),
        *("io.encode_jpeg", "io.encode_png"),
    ],
}
