"""Files as people save them read as clean ones do, or the error names the cause."""

import gzip

import numpy as np
import pytest
from PIL import Image

import dataflow as df

Dataset = df.data.Dataset
CLEAN = "width,count,name,label\n1.5,3,rosé,0\n-2e3,4,a b,1\n,5,c,0\n"
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n  \n") + ",,,\n",
    "no last newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "named delimiter": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "row numbers": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "NA": CLEAN.replace("\n,", "\nNA,"),
}


def saved(folder, content):
    path = folder / "données.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("how", SAVED)
def test_a_csv_reads_alike_however_it_was_saved(how, tmp_path):
    dataset = Dataset.from_csv(saved(tmp_path, SAVED[how]), label="label")
    ((features, labels),) = dataset.batch(len(dataset))
    assert list(features) == ["width", "count", "name"]
    np.testing.assert_array_equal(features["width"], np.float32([1.5, -2e3, np.nan]), strict=True)
    np.testing.assert_array_equal(features["count"], np.int64([3, 4, 5]), strict=True)
    assert features["name"].tolist() == ["rosé".encode(), b"a b", b"c"]
    assert labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN.encode("utf-16"), "utf-16"),
        (CLEAN.encode("utf-16-le"), "utf-16"),
        (CLEAN.encode("cp1252"), "encoding"),
        ("a,b\n1,2\n\n3\n", "line 4 has 1 fields"),
        ("a,b\n1,2\n3,4,5\n", "line 3 has 3 fields"),
        ('a,b\n1,"2\n', "line 2"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ("a,b\n1,2\n1O,3\n", r"'a' holds the text '1O' \(.*line 3\)"),
        ('a,b\n"1,234",2\n', "decimals or thousands"),
        ("a;b\n1,5;2\n1.500;3\n", "both as"),
        ("a,b;c\n1,2;3\n", "delimiter"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "Pass `names`"),
        ("Report\na;b\n1;2\n3;4\n", "begins with 'Report'.*2 fields between ';'"),
        ("a;b\n1,5;3\n2,5;4.200\n", r"'b' has '4\.200'.*decimals or thousands"),
        ("a;b\n1;3\n2;4.200\n", r"'b' has '4\.200'.*decimals or thousands"),
        ("a;b\n1.5;3\n2.5;4,200\n", "'b' has '4,200'.*decimals or thousands"),
        ("a,b\n1,1e39\n", "'1e39'.*cannot hold"),
        (f"a,b\n1,{2**63}\n", "cannot hold"),
    ],
)
def test_a_fault_in_a_csv_is_named_before_any_row_is_given(content, message, tmp_path):
    with pytest.raises(df.errors.InvalidArgumentError, match=message):
        Dataset.from_csv(saved(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a;b\n0.5;4.125\n", {}),
        ("a;b\n0,5;4,125\n", {}),
        ("a;b\n1;4,125\n", {}),
        ("a,b\n1,4.125\n", {}),
        ("a;b\n1;4.125\n", {"dtypes": {"b": df.float32}}),
        ("0,1,b\n1,2,4.125\n", {"columns": ["0", "b"]}),
    ],
)
def test_what_could_read_two_ways_is_settled_by_the_rest(content, options, tmp_path):
    (row,) = Dataset.from_csv(saved(tmp_path, content), **options)
    assert row["b"] == 4.125


@pytest.mark.parametrize(
    "options", [{"delimiter": "::"}, {"encoding": "utf-9"}, {"columns": "width"}, {"names": []}]
)
def test_a_bad_option_is_named(options, tmp_path):
    with pytest.raises(df.errors.InvalidArgumentError, match=next(iter(options))):
        Dataset.from_csv(saved(tmp_path, CLEAN), **options)


def test_a_csv_s_options(tmp_path):
    path = saved(tmp_path, "007|1|x\n008|2|y\n".encode("utf-16"))
    options = {"names": ["id", "n", "t"], "columns": ["id", "n"], "encoding": "utf-16"}
    dataset = Dataset.from_csv([path, path], dtypes={"id": df.string, "n": df.float64}, **options)
    assert list(dataset) == [{"id": b"007", "n": 1.0}, {"id": b"008", "n": 2.0}] * 2
    with pytest.raises(ValueError, match="no column 'm'"):
        Dataset.from_csv(path, label="m", **options)
    with pytest.raises(df.errors.InvalidArgumentError, match=r"'1\.5' .*line 2.*int32 cannot"):
        Dataset.from_csv(saved(tmp_path, CLEAN), dtypes={"width": df.int32})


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
