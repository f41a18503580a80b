"""Opens an image that may be damaged, or far larger than its file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from dataflow.errors import DataflowError, ResourceExhaustedError
from dataflow.support import limits


@contextmanager
def opened(
    file: IO[bytes], formats: tuple[str, ...], subject: str, damaged: type[DataflowError]
) -> Iterator[Any]:
    """Pillow decodes when pixels are first asked for, so the block's errors are translated too.

    It knows many more formats than any caller allows, and starts another program for some.
    """
    from PIL import Image

    try:
        image = Image.open(file, formats=formats)
        limits.PIXELS.check(image.width * image.height, subject)
        # Decoding alone skips a PNG's checksums, and leaves wrong pixels where it was damaged.
        image.verify()
        with Image.open(file, formats=formats) as image:
            yield image
    except DataflowError:
        raise
    except Image.DecompressionBombError:
        raise limits.PIXELS.passed_by(subject) from None
    except MemoryError:
        raise ResourceExhaustedError(f"{subject} is too large for the memory here.") from None
    except Image.UnidentifiedImageError:
        raise damaged(f"{subject} is damaged, or is none of {', '.join(formats)}.") from None
    # Pillow's parsers let through whatever a bad field leads to, of a dozen types.
    except Exception as error:
        raise damaged(f"{subject} is damaged: {error}") from None
