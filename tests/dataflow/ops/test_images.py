"""Image files, and image and signal ops in datasets and under a strategy."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import dataflow as df
from dataflow.primitives.boundary import Feed
from tests.dataflow.oracle import Oracle
from tests.dataflow.rows.row import tensorflow

RNG = np.random.default_rng(0)
RGBA = RNG.integers(0, 256, (6, 5, 4), np.uint8)
DEEP = RNG.integers(0, 2**16, (6, 5, 4), np.uint16)


def encoded(mode, format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(RGBA if "A" in mode else RGBA[..., :3]).convert(mode).save(
        file, format, **options
    )
    return file.getvalue()


def deep_png(channels):
    """Pillow cannot write these."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = struct.pack(">IIBBBBB", 5, 6, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row[:, :channels].astype(">u2").tobytes() for row in DEEP)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def test_pngs_decode_as_in_tensorflow(run):
    files = [encoded(mode) for mode in ("L", "LA", "P", "RGB", "RGBA")]
    files += [encoded("P", transparency=3), deep_png(1), deep_png(3), deep_png(4)]

    def decoded(m):
        return [m.image.decode_png(file, channels) for file in files for channels in (0, 1, 3, 4)]

    tf = tensorflow()
    with tf.Graph().as_default(), tf.Session() as session:
        expected = session.run(decoded(tf))
    for number, (ours, theirs) in enumerate(zip(run(decoded(df)), expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), divmod(number, 4)
        np.testing.assert_allclose(
            ours, theirs.astype(int), 0, number % 4 == 1, err_msg=str(number)
        )


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_bit_survives(run, channels):
    found = run(df.io.decode_png(deep_png(channels), dtype=df.uint16))
    np.testing.assert_array_equal(found, DEEP[..., :channels], strict=True)
    for pixels in (RGBA[..., :channels], DEEP[..., :1]):
        again = df.io.decode_png(df.io.encode_png(pixels), dtype=pixels.dtype)
        np.testing.assert_array_equal(run(again), pixels, strict=True)


def test_a_png_of_single_bits_is_opaque(run):
    found = run(df.io.decode_png(encoded("1"), 4))
    assert set(found[..., :3].flat) == {0, 255} and set(found[..., 3].flat) == {255}


def test_jpegs(run):
    smooth = np.uint8(np.indices((16, 16, 3)).sum(0) * 6)
    for pixels in (smooth, smooth[..., :1]):
        again = run(df.io.decode_jpeg(df.io.encode_jpeg(pixels)))
        assert again.shape == pixels.shape and np.abs(again - pixels.astype(int)).max() < 5
    found = run(df.io.decode_jpeg(encoded("CMYK", "JPEG", quality=100)))
    assert np.abs(found - RGBA[..., :3].astype(int)).max() < 4
    assert run(df.io.decode_jpeg(encoded("RGB", "JPEG"), 1)).shape == (6, 5, 1)


def test_decode_image_takes_any_format_and_scales(run):
    gif = encoded("RGB", "GIF", save_all=True, append_images=[Image.new("RGB", (5, 6))])
    assert run(df.io.decode_image(gif)).shape == (2, 6, 5, 3)
    assert run(df.io.decode_image(gif, expand_animations=False)).shape == (6, 5, 3)
    found = run(df.io.decode_image(encoded("RGB", "BMP"), dtype=df.float32))
    np.testing.assert_allclose(found, RGBA[..., :3] / 255, 1e-6)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "of 0 bytes"),
        (b"cat.png", "use df.io.read_file"),
        (encoded("RGB")[:70], "damaged"),
        (encoded("RGB", "JPEG")[:-30], "damaged"),
    ],
)
def test_bad_bytes_are_named(run, data, complaint):
    contents = df.placeholder(df.string, [])
    with pytest.raises(df.errors.InvalidArgumentError, match=rf"test_images.py.*{complaint}"):
        run(df.io.decode_png(contents), {contents: data})


def test_files_are_read_and_written_anew_in_each_run(tmp_path, local_session):
    path, text = tmp_path / "new" / "é", df.placeholder(df.string, [])
    write, read = df.write_file(path, text), df.read_file(path)
    with df.control_dependencies([write]):
        written = df.read_file(path)
    sess = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
    with pytest.raises(df.errors.NotFoundError, match=r"read_file.*no file .*é"):
        sess.run(read)
    for data in (b"one\0", b"", b"three"):
        assert sess.run(written, {text: data}) == sess.run(read) == data
    assert list(path.parent.iterdir()) == [path]


def test_a_dataset_decodes_and_augments(tmp_path, local_session):
    for size in (5, 6, 9):
        Image.new("RGB", (size, 7), (size, size, size)).save(tmp_path / f"{size}.png")

    def load(name):
        image = df.image.resize(df.io.decode_image(df.io.read_file(name), 3), [4, 4])
        image = df.image.rot90(image, df.random_uniform([], 0, 4, df.int32))
        return df.image.random_flip_left_right(df.image.random_crop(image, [3, 3, 3]))

    names = df.data.Dataset.from_tensor_slices(sorted(map(str, tmp_path.iterdir())))
    batch = df.data.make_one_shot_iterator(names.map(load, 2).batch(3)).get_next()
    assert batch.shape == [None, 3, 3, 3]
    found = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")]).run(batch)
    np.testing.assert_allclose(found.reshape(3, -1).T, [[5, 6, 9]] * 27, 1e-6)


def test_one_seed_keeps_an_image_and_its_mask_in_step(run):
    images = RNG.normal(size=(32, 4, 4, 1))

    def changed():
        return df.random_crop(df.image.random_flip_left_right(images, 1), [32, 2, 2, 1], 2)

    pair = changed(), changed()
    for _ in range(3):
        np.testing.assert_array_equal(*run(pair))


def test_random_geometry_reaches_every_outcome(run):
    df.set_random_seed(0)
    image = np.arange(6).reshape(2, 3, 1)
    crop, flips = df.random_crop(image, [1, 2, 1]), df.image.random_flip_up_down([image] * 40)
    assert {run(crop).flat[0] for _ in range(40)} == {0, 1, 3, 4}
    assert set(run(flips)[:, 0, 0, 0]) == {0, 3}


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda x: df.image.random_crop(x, [7, 2, 4]), "take 7 from axis 0, which has 6"),
        (lambda x: df.image.pad_to_bounding_box(x, 1, 0, 6, 5), "row 7, of only 6"),
        (lambda x: df.image.crop_to_bounding_box(x, 4, 0, 3, 5), "4:7 is not inside"),
        (lambda x: df.image.resize(x, [0, 2]), "at least one pixel"),
        (df.image.rgb_to_grayscale, "4 channels, not 3"),
        (df.image.encode_jpeg, "cannot have 4 channels"),
    ],
)
def test_wrong_sizes_fail_when_they_are_known(run, build, complaint):
    x = df.placeholder(df.uint8, [None] * 3)
    with pytest.raises(ValueError, match=complaint):
        run(build(x), {x: RGBA})
    with pytest.raises(ValueError, match=complaint):
        build(df.constant(RGBA))


@pytest.mark.parametrize("length", [16, 1024])
def test_a_spectrogram_and_its_gradient_stay_real_and_split(local_session, length):
    x, gain = df.placeholder(df.float32, [None, None]), df.Variable(1.0)
    logs = df.log(df.abs(df.signal.stft(x * gain, length, length // 2)) + 1e-3)
    fetches = [logs, *df.gradients(logs, [x, gain])]
    feeds = {x: np.vstack([np.zeros(4 * length), RNG.normal(size=(4, 4 * length))])}
    nodes = Oracle().nodes(fetches, feeds)
    assert sum(isinstance(node.primitive, Feed) for node in nodes) == 1
    assert any(node.primitive.host_only for node in nodes) == (length > 512)
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 2
    sess = local_session(devices=devices, strategy=df.distribute.MirroredStrategy())
    for found, expected in zip(sess.run(fetches, feeds), Oracle().run(fetches, feeds), strict=True):
        assert np.isfinite(found).all()
        np.testing.assert_allclose(found, expected, 1e-3, 1e-3)
    assert sorted(sess.plan(fetches, feeds).shares.values()) == [2, 3]


def test_complex_numbers_are_fed_fetched_and_differentiated(run):
    z, value = df.placeholder(df.complex64, [None]), np.complex64([3 + 4j, 0, -1e30j])
    found = run(
        [df.abs(z), df.signal.ifft(df.signal.fft(z[:2])), *df.gradients(abs(z), z)], {z: value}
    )
    for ours, expected in zip(found, [abs(value), value[:2], [0.6 + 0.8j, 0, -1j]], strict=True):
        np.testing.assert_allclose(ours, expected, 1e-6, 1e-6)
