"""Files as people save them read as clean ones do, or the error names the cause."""

import gzip

import numpy as np
import pytest
from PIL import Image

import dataflow as df

Dataset = df.data.Dataset


def saved(folder, content):
    path = folder / "données.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_lines_of_text(tmp_path):
    saved(tmp_path, "\ufeffone\r\n\ntwo")
    (path,) = Dataset.list_files(tmp_path / "*.csv")
    assert list(df.data.TextLineDataset(path)) == [b"one", b"", b"two"]


def idx_bytes(array, code):
    return (
        bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    )


def test_idx_files_pair_up(tmp_path):
    images, labels = np.arange(24, dtype=">f4").reshape(2, 3, 4), np.uint8([7, 9])
    (tmp_path / "images.gz").write_bytes(gzip.compress(idx_bytes(images, 0x0D)))
    (tmp_path / "labels.gz").write_bytes(idx_bytes(labels, 0x08))
    (batch,) = Dataset.from_idx(tmp_path / "images.gz", tmp_path / "labels.gz").batch(2)
    np.testing.assert_array_equal(batch[0], images.astype(np.float32), strict=True)
    np.testing.assert_array_equal(batch[1], labels, strict=True)


GOOD = idx_bytes(np.zeros((2, 3), np.uint8), 0x08)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX"),
        (b"<html>Not found</html>", "not an IDX"),
        (GOOD[:-1], "should hold 6 values, but has 5"),
        (gzip.compress(GOOD + bytes(1 << 20)), "has more"),
        (gzip.compress(GOOD)[:-12], "damaged"),
        (GOOD[:4] + b"\0\0\xff\xff" * 2, "has 0"),
    ],
    ids=range(6),
)
def test_a_bad_idx_file_is_named(content, message, tmp_path):
    with pytest.raises(df.errors.DataLossError, match=message):
        Dataset.from_idx(saved(tmp_path, content))


def test_pictures_are_upright_and_of_one_size_and_kind(tmp_path):
    for name in ("dog", "cat/young", ".ipynb_checkpoints"):
        (tmp_path / name).mkdir(parents=True)
    Image.new("RGBA", (9, 5), (10, 20, 30, 255)).save(tmp_path / "cat/young/a.PNG")
    Image.fromarray(np.full((4, 4), 128 << 8, np.uint16)).save(tmp_path / "dog/b.png")
    sideways, exif = Image.fromarray(np.uint8([[0, 0], [255, 255]])), Image.Exif()
    exif[0x0112] = 6
    sideways.save(tmp_path / "dog/c.png", exif=exif)
    for junk in ("dog/._b.png", "dog/Thumbs.db", ".ipynb_checkpoints/d.png"):
        (tmp_path / junk).write_text("junk")
    dataset = Dataset.from_image_folder(tmp_path, (2, 2), shuffle=False)
    ((images, labels),) = dataset.batch(3)
    assert (dataset.class_names, labels.tolist()) == (["cat", "dog"], [0, 1, 1])
    assert dataset.element_spec[0] == df.TensorSpec([2, 2, 3])
    assert images[:2, 0, 0].tolist() == [[10, 20, 30], [128] * 3]
    assert images[2, :, :, 0].tolist() == [[255, 0], [255, 0]]
    (tmp_path / "dog/e.jpg").write_text("junk")
    with pytest.raises(df.errors.DataLossError, match=r"e\.jpg"):
        list(Dataset.from_image_folder(tmp_path, (2, 2)))


@pytest.mark.parametrize(
    ("mode", "format", "error"),
    [
        ("F", "TIFF", df.errors.UnimplementedError),
        ("I", "TIFF", df.errors.UnimplementedError),
        # Pillow would hand it to Ghostscript.
        ("L", "EPS", df.errors.DataLossError),
    ],
)
def test_a_picture_that_would_be_misread_is_refused(mode, format, error, tmp_path):
    (tmp_path / "cat" / "a folder.png").mkdir(parents=True)
    Image.new(mode, (2, 2), 100).save(tmp_path / "cat" / "b.tif", format)
    with pytest.raises(error, match=r"b\.tif (has floats|is damaged, or is none of)"):
        list(Dataset.from_image_folder(tmp_path, (2, 2), shuffle=False))


def test_a_folder_gives_whatever_pillow_reads(tmp_path):
    names = {"a.jfif": "JPEG", "b.jpe": "JPEG", "c.ppm": "PPM", "d.avif": "AVIF", "e.tga": "TGA"}
    names |= {"no suffix": "PNG", "f.jpg_large": "JPEG"}
    for name, format in names.items():
        (tmp_path / "all" / name).mkdir(parents=True)
        Image.new("RGB", (4, 4), (128,) * 3).save(tmp_path / "all" / name / name, format)
        (tmp_path / "all" / name / "notes.txt").write_text("No picture.")
    (tmp_path / "elsewhere").mkdir()
    Image.fromarray(np.full((4, 4), 128 << 8, np.uint16)).save(tmp_path / "elsewhere" / "g.pgm")
    (tmp_path / "all" / "a.jfif" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "elsewhere")
    ((images, labels),) = Dataset.from_image_folder(tmp_path / "all", (2, 2), shuffle=False).batch(
        9
    )
    assert labels.tolist() == [0, *range(len(names))]
    np.testing.assert_allclose(images, 128, atol=2)
    (tmp_path / "elsewhere" / "h.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(df.errors.UnimplementedError, match=r"h\.HEIC"):
        Dataset.from_image_folder(tmp_path / "all", (2, 2))
