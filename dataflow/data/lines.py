"""Text files as a dataset."""

from dataflow.data import text_files
from dataflow.data.arguments import Paths, as_paths
from dataflow.data.dataset import Dataset


class TextLineDataset(Dataset):
    """The lines of some text files, as strings without their line ends."""

    def __init__(self, filenames: Paths, *, encoding: str = "utf-8-sig") -> None:
        super().__init__(text_files.lines(as_paths(filenames), encoding))
