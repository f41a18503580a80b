"""IDX, CSV, lines of text and pictures."""

import csv
import gzip
import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dataflow as df
from tests.dataflow.data.test_csv import SAVED
from tests.dataflow.data.test_files import idx_bytes
from tests.dataflow.oracle import Oracle
from tests.fuzz.harness import REFUSED, attempt, damaged_bytes, fuzzed

Dataset = df.data.Dataset
ARRAY = np.arange(12, dtype=">i2").reshape(3, 2, 2)
IDX = idx_bytes(ARRAY, 0x0B)


def test_idx(tmp_path):
    file = tmp_path / "images"

    def read():
        dataset = Dataset.from_idx(file)
        return len(dataset), list(dataset.take(4))

    @fuzzed(100)
    @given(damaged_bytes(IDX), st.booleans())
    def check_contents(data, packed):
        file.write_bytes(gzip.compress(data) if packed else data)
        if (found := attempt(read)) is not REFUSED:
            assert found[0] == int.from_bytes(data[4:8])
            values = b"".join(x.astype(x.dtype.newbyteorder(">")).tobytes() for x in found[1])
            assert found[0] > 4 or data[3] == 1 or values == data[4 + 4 * data[3] :]

    @fuzzed(40)
    @given(damaged_bytes(gzip.compress(IDX, mtime=0)))
    def check_packing(data):
        file.write_bytes(data)
        if (found := attempt(read)) is not REFUSED:
            np.testing.assert_array_equal(found[1], ARRAY)

    check_contents()
    check_packing()


_TEXT_PIECES = [x.encode() for x in (*',;\t|"\r\n\0 .-e\ufeff', "sep=", "1e99", "9" * 5000)]
_TEXTS = st.one_of(*(damaged_bytes(text.encode(), _TEXT_PIECES) for text in SAVED.values()))


def test_a_csv_that_is_accepted_gives_every_row(tmp_path):
    file = tmp_path / "table.csv"

    @fuzzed(150)
    @given(_TEXTS, st.sampled_from([{}, {"label": "label"}, {"dtypes": {"count": df.uint8}}]))
    def check(data, options):
        file.write_bytes(data)
        if (dataset := attempt(lambda: Dataset.from_csv(file, **options))) is not REFUSED:
            assert len(list(dataset)) == len(dataset)

    check()


_CELLS = {
    np.int64: st.integers(-(2**63), 2**63 - 1),
    np.float32: st.floats(width=32),
    np.bytes_: st.lists(st.sampled_from('a ,;|"\n.1é'), max_size=5).map(
        lambda x: f"x{''.join(x)}x"
    ),
}


def test_a_csv_gives_what_was_written_or_is_refused(tmp_path):
    file = tmp_path / "table.csv"

    @fuzzed(40)
    @given(st.lists(st.tuples(*_CELLS.values()), min_size=1, max_size=3), st.sampled_from(",;\t|"))
    def check(rows, delimiter):
        with file.open("w", encoding="utf-8", newline="") as text:
            csv.writer(text, delimiter=delimiter).writerows([("a", "b", "c"), *rows])
        if (found := attempt(lambda: list(Dataset.from_csv(file)))) is REFUSED:
            # Such as 1.125 between semicolons.
            assert delimiter == ";"
            return
        expected = [{"a": a, "b": np.float32(b), "c": c.encode()} for a, b, c in rows]
        np.testing.assert_equal(found, expected)

    check()


def test_lines_are_all_of_the_text(tmp_path):
    file = tmp_path / "lines.txt"

    @fuzzed(40)
    @given(_TEXTS)
    def check(data):
        file.write_bytes(data)
        if (lines := attempt(lambda: list(df.data.TextLineDataset(file)))) is not REFUSED:
            assert b"".join(lines) == re.sub(rb"\A\xef\xbb\xbf|[\r\n]", b"", data)

    check()


def encoded(format, mode="RGB", **options):
    pixels = (np.arange(60).reshape(4, 5, 3) * 4).astype(np.uint8)
    image, file, exif = Image.fromarray(pixels).convert(mode), io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    more = {"append_images": [image.rotate(180)], "save_all": True} if format == "GIF" else {}
    image.save(file, format, exif=exif, **more, **options)
    return file.getvalue()


PNG = encoded("PNG")
_PICTURES = [PNG, encoded("PNG", "P"), *map(encoded, ["JPEG", "GIF", "BMP", "WEBP", "TIFF"])]


@pytest.mark.filterwarnings("ignore:::PIL")
def test_pictures(tmp_path, graph):
    data = df.placeholder(df.string, [])
    pixels, run = df.io.decode_image(data), Oracle(graph).run
    (tmp_path / "class").mkdir()
    expected = run(pixels, {data: PNG})

    @fuzzed(100)
    @given(st.one_of(*(st.tuples(st.just(x), damaged_bytes(x)) for x in _PICTURES)))
    def check(pair):
        whole, damaged = pair
        # A few bytes can describe a picture that is legal, and fills a gigabyte.
        found = attempt(run, pixels, {data: damaged}, may_exhaust=True)
        if whole is PNG and found is not REFUSED:
            np.testing.assert_array_equal(found, expected)
        (tmp_path / "class" / "a.png").write_bytes(damaged)
        found = attempt(lambda: list(Dataset.from_image_folder(tmp_path, (2, 3))), may_exhaust=True)
        assert found is REFUSED or found[0][0].shape == (2, 3, 3)

    check()


def test_a_png_s_checksum_is_heeded():
    end = PNG.index(b"IEND") - 5
    damaged = PNG[:end] + bytes([PNG[end] ^ 1]) + PNG[end + 1 :]
    with pytest.raises(df.errors.InvalidArgumentError, match="checksum"):
        Oracle().run(df.io.decode_png(damaged))
