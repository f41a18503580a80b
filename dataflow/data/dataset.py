"""The Dataset that users see. Its names and arguments follow tf.data."""

from __future__ import annotations

import builtins
import glob
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from collections.abc import Iterator as PythonIterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.api import upper_layers
from dataflow.core.graph import get_default_graph
from dataflow.core.shapes import TensorType
from dataflow.core.specs import TensorSpec
from dataflow.data import (
    background,
    batching,
    idx,
    image_folders,
    interleaving,
    repeating,
    selection,
    shuffling,
    sources,
)
from dataflow.data.arguments import (
    AUTOTUNE,
    PathLike,
    Paths,
    amount,
    as_paths,
    as_seed,
    as_types,
    positive,
)
from dataflow.data.functions import Count, Function, applied
from dataflow.data.iterators import Iterator, Typed, declared, entropy_of
from dataflow.data.pipe import Pass, Pipe
from dataflow.data.windows import Windows
from dataflow.errors import BadTypeError, BadValueError, NotFoundError, UnimplementedError
from dataflow.ops.sizes import as_int
from dataflow.support import nest

INFINITE_CARDINALITY, UNKNOWN_CARDINALITY = -1, -2
_PREFETCHED = 2
# TensorFlow takes the number of cores, but then the order would depend on the machine.
_CYCLE = 16


class Dataset(Typed):
    """A sequence of elements: arrays, alone or in tuples and dicts.

    Loop over it for NumPy values, give it to `Model.fit`, or make an iterator for tensors. Each
    method gives a new Dataset.
    """

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._types = pipe.remote.types if pipe.remote else pipe.static_types
        graph = get_default_graph()
        self._entropy, self._passes = entropy_of(graph), count()
        self._loops = graph._attached(count)

    @staticmethod
    def from_tensor_slices(tensors: Any, name: str | None = None) -> Dataset:
        """The rows of some arrays or tensors."""
        return Dataset(sources.slices(tensors))

    @staticmethod
    def from_tensors(tensors: Any, name: str | None = None) -> Dataset:
        """One element."""
        return Dataset(sources.whole(tensors))

    @staticmethod
    def range(*arguments: int, output_type: Any = dtypes.int64) -> Dataset:
        """The numbers that Python's `range` gives."""
        steps = builtins.range(*map(as_int, arguments))
        return Dataset(sources.numbers(steps, dtypes.as_dtype(output_type)))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        output_types: Any = None,
        output_shapes: Any = None,
        args: Sequence[Any] | None = None,
        output_signature: Any = None,
    ) -> Dataset:
        """What `generator(*args)` yields, called anew for each pass.

        Without types or a signature, the first few elements decide them.
        """
        if not callable(generator):
            raise BadTypeError(f"Give a function, or use from_iterable; got {generator!r:.80}.")
        types = as_types(output_signature)
        types = types if output_types is None else declared(output_types, output_shapes)
        return Dataset(sources.generated(lambda: generator(*args or ()), types, "the generator"))

    @staticmethod
    def from_iterable(iterable: Iterable[Any], output_signature: Any = None) -> Dataset:
        """What any iterable gives, such as a list or a PyTorch DataLoader."""
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise BadTypeError(f"Expected an iterable, but got {iterable!r:.80}.")
        return Dataset(sources.iterated(iterable, as_types(output_signature)))

    @staticmethod
    def from_csv(
        paths: Paths,
        *,
        label: str | None = None,
        columns: Sequence[str] | None = None,
        names: Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        delimiter: str | None = None,
        encoding: str = "utf-8-sig",
        decimal: str | None = None,
        skip_rows: int | None = None,
        skip_footer: int | None = None,
    ) -> Dataset:
        """A dict of scalars for each row or, with a `label` column, that dict and the label.

        A column is int64, string, or float32 unless its numbers need float64, or else as `dtypes`
        says. A missing number is NaN. `columns` picks some, and `names` is for files with no
        header. `delimiter`, `decimal`, `skip_rows` (the lines above the header) and `skip_footer`
        (the rows below the examples) are needed only where an error asks for them.
        """
        from dataflow.data.tables import survey

        pipe = survey.pipe(
            as_paths(paths),
            label=label,
            columns=columns,
            names=names,
            dtypes=dtypes or {},
            delimiter=delimiter,
            decimal=decimal,
            encoding=encoding,
            skip_rows=skip_rows,
            skip_footer=skip_footer,
        )
        return Dataset(pipe)

    @staticmethod
    def from_idx(*paths: PathLike) -> Dataset:
        """The rows of IDX files, gzipped or not. Several files give tuples: images and labels."""
        arrays = tuple(idx.read(path) for path in as_paths(paths))
        return Dataset(sources.slices(arrays if len(arrays) > 1 else arrays[0]))

    @staticmethod
    def from_image_folder(
        folder: PathLike,
        image_size: tuple[int, int],
        *,
        color_mode: str = "rgb",
        shuffle: bool = True,
        seed: int | None = None,
    ) -> ImageFolder:
        """(image, label) pairs from a folder with a folder of pictures for each class.

        An image is float32[height, width, channels], from 0 to 255. A label is an int32 index into
        the result's `class_names`, which are in sorted order.
        """
        height, width = (positive("image_size", size) for size in image_size)
        shape = height, width, image_folders.channels(color_mode)
        classes, paths, labels = image_folders.listing(Path(folder))

        def load(number: Any, label: Any, rng: object) -> tuple[np.ndarray, Any]:
            return image_folders.picture(paths[number], (height, width), color_mode), label

        files = Dataset.from_tensor_slices((np.arange(len(paths)), np.array(labels, np.int32)))
        files = files.shuffle(len(paths), seed) if shuffle else files
        types = TensorType(dtypes.float32, shape), TensorType(dtypes.int32, ())
        pipe = replace(files.map(load, AUTOTUNE, seed=0)._pipe, types=types, guessed=False)
        return ImageFolder(pipe, classes)

    @staticmethod
    def from_ray(dataset: Any, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """Batches of a Ray Data dataset, as dicts by column.

        Each device reads its own rows from Ray's object store. Map and shuffle in Ray Data; only
        `repeat`, `take`, `skip` and `prefetch` can follow here.
        """
        rows = positive("batch_size", batch_size)
        return Dataset(
            upper_layers.load("workers.cluster.ray_rows:pipe")(dataset, rows, drop_remainder)
        )

    @staticmethod
    def list_files(
        file_pattern: Paths, shuffle: bool | None = None, seed: int | None = None
    ) -> Dataset:
        """The paths that match some glob patterns, shuffled unless `shuffle` is False."""
        found = sorted({x for pattern in as_paths(file_pattern) for x in glob.glob(str(pattern))})
        if not found:
            raise NotFoundError(f"No file matches {file_pattern}.")
        files = Dataset.from_tensor_slices([os.fsencode(path) for path in found])
        return files if shuffle is False else files.shuffle(len(found), seed)

    @staticmethod
    def zip(*datasets: Any) -> Dataset:
        """Elements taken in step from some datasets, nested as those are."""
        given = datasets[0] if len(datasets) == 1 else datasets
        given = tuple(given) if isinstance(given, list) else given
        parts = nest.flatten(given)
        if not parts or not all(isinstance(part, Dataset) for part in parts):
            raise BadTypeError(f"Only datasets can be zipped, not {given!r:.80}.")
        return Dataset(selection.zipped(given, [part._local("zip") for part in parts]))

    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        seed: int | None = None,
    ) -> Dataset:
        """Each element through a function, on that many threads, and always in order.

        A function of df ops is traced once, and its random ops draw afresh for each element. Any
        other is given arrays. With a `seed` it is always given arrays, and as `rng` a NumPy
        generator of the element's own.
        """
        threads = amount("num_parallel_calls", num_parallel_calls, os.cpu_count() or 1)
        function = Function(map_func, self._local("map"), as_seed(seed))
        return Dataset(background.mapped(self._pipe, function, threads))

    def flat_map(self, map_func: Callable[..., Dataset]) -> Dataset:
        """The elements of the dataset that a function makes of each element, one after another."""
        return self.interleave(map_func, cycle_length=1)

    def interleave(
        self,
        map_func: Callable[..., Dataset],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> Dataset:
        """As `flat_map`, but by turns: `block_length` from each of `cycle_length` open datasets."""

        def build(element: Any) -> Pipe:
            if not isinstance(made := applied(map_func, element), Dataset):
                raise BadTypeError(f"The function must give a Dataset, not {made!r:.80}.")
            return made._local("interleave")

        cycle = amount("cycle_length", AUTOTUNE if cycle_length is None else cycle_length, _CYCLE)
        block = amount("block_length", block_length, 1)
        inner = interleaving.InnerPipe(build, self._local("interleave"))
        return Dataset(interleaving.interleaved(self._pipe, inner, cycle, block))

    def window(
        self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False
    ) -> Windows:
        """Datasets of `size` elements, `stride` apart, one from every `shift`th element on.

        Each component has its own. `flat_map` or `interleave` must follow.
        """
        steps = {"size": size, "shift": size if shift is None else shift, "stride": stride}
        numbers = (positive(name, x) for name, x in steps.items())
        stacked = interleaving.windows(self._local("window"), *numbers, only_full=drop_remainder)
        return Windows(Dataset(stacked))

    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        """The elements for which a function, as `map` takes it, is true."""
        return Dataset(selection.filtered(self._pipe, Function(predicate, self._local("filter"))))

    def shuffle(
        self,
        buffer_size: Any,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = True,
    ) -> Dataset:
        """Each element is drawn from the next `buffer_size`."""
        size = Count("buffer_size", buffer_size, least=1)
        anew = reshuffle_each_iteration is not False
        return Dataset(shuffling.shuffled(self._local("shuffle"), size, as_seed(seed), anew=anew))

    def repeat(self, count: Any = None) -> Dataset:
        """That many passes, or with None no end of them."""
        times = Count("count", -1 if count is None else count, least=-1)
        return Dataset(repeating.repeated(self._pipe, times))

    def take(self, count: Any) -> Dataset:
        """At most the first `count` elements, or with -1 all."""
        return Dataset(selection.taken(self._pipe, Count("count", count, least=-1)))

    def skip(self, count: Any) -> Dataset:
        """All but the first `count` elements."""
        return Dataset(selection.skipped(self._pipe, Count("count", count, least=0)))

    def shard(self, num_shards: int, index: int) -> Dataset:
        """Every `num_shards`th element, from number `index` on."""
        if not 0 <= as_int(index) < as_int(num_shards):
            raise BadValueError(f"There is no shard {index} among {num_shards}.")
        return Dataset(selection.sharded(self._pipe, int(num_shards), int(index)))

    def concatenate(self, dataset: Dataset) -> Dataset:
        """These elements, then those of `dataset`."""
        return Dataset(selection.joined(self._local("concatenate"), dataset._local("concatenate")))

    def enumerate(self, start: int = 0) -> Dataset:
        """Each element after its number."""
        pipe = Dataset.zip(Dataset.range(start, 2**62), self)._pipe
        return Dataset(replace(pipe, parts=tuple(replace(x, is_numbered=True) for x in pipe.parts)))

    def cache(self) -> Dataset:
        """Keeps the elements in memory, from the first pass that reaches the end."""
        return Dataset(selection.cached(self._local("cache")))

    def batch(self, batch_size: Any, drop_remainder: bool = False) -> Dataset:
        """Elements stacked along a new first axis. The last batch may be short."""
        pipe, size = self._local("batch"), Count("batch_size", batch_size, least=1)
        join = batching.Stacking(pipe)
        return Dataset(batching.batched(pipe, size, join, only_full=drop_remainder))

    def padded_batch(
        self,
        batch_size: Any,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
    ) -> Dataset:
        """As `batch`, with each size padded: to `padded_shapes`, or to the batch's largest."""
        pipe, size = self._local("padded_batch"), Count("batch_size", batch_size, least=1)
        join = batching.Padding(pipe, padded_shapes, padding_values)
        return Dataset(batching.batched(pipe, size, join, only_full=drop_remainder))

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
    ) -> Dataset:
        """Padded batches of elements whose lengths lie between the same two boundaries."""
        pipe = self._local("bucket_by_sequence_length")
        padding = padded_shapes, padding_values
        join = batching.Stacking(pipe) if no_padding else batching.Padding(pipe, *padding)
        buckets = Function(element_length_func, pipe), bucket_boundaries, bucket_batch_sizes, join
        to_boundary, only_full = pad_to_bucket_boundary, drop_remainder
        return Dataset(
            batching.bucketed(pipe, *buckets, to_boundary=to_boundary, only_full=only_full)
        )

    def unbatch(self) -> Dataset:
        """The rows of each element."""
        return Dataset(batching.unbatched(self._local("unbatch")))

    def prefetch(self, buffer_size: int = AUTOTUNE) -> Dataset:
        """Has a thread keep that many elements ready, so that loading overlaps the step."""
        if buffer_size == 0:
            return self
        ahead = amount("buffer_size", buffer_size, _PREFETCHED)
        return Dataset(background.prefetched(self._pipe, ahead))

    def apply(self, transformation_func: Callable[[Dataset], Dataset]) -> Dataset:
        """`transformation_func(self)`, for use in a chain of calls."""
        return transformation_func(self)

    def make_one_shot_iterator(self) -> Iterator:
        """An iterator whose `get_next` gives the elements as tensors."""
        return Iterator(self._pipe.static_types, self._pipe)

    make_initializable_iterator = make_one_shot_iterator

    @property
    def element_spec(self) -> Any:
        """A `TensorSpec` for each component."""
        return nest.map_leaves(lambda type: TensorSpec(type.shape, type.dtype), self._types)

    def cardinality(self) -> int:
        """The number of elements, or INFINITE_CARDINALITY or UNKNOWN_CARDINALITY."""
        if self._pipe.count is None:
            return UNKNOWN_CARDINALITY
        return INFINITE_CARDINALITY if math.isinf(self._pipe.count) else int(self._pipe.count)

    def as_numpy_iterator(self) -> PythonIterator[Any]:
        """A new pass over the elements, as NumPy values."""
        return self._resumed(self._entropy, next(self._passes), 0, (next(self._loops), 0))

    __iter__ = as_numpy_iterator

    def __len__(self) -> int:
        if self._pipe.length is None:
            raise BadTypeError(f"Its length is {'infinite' if self._pipe.count else 'unknown'}.")
        return self._pipe.length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<df.data.Dataset of {nest.map_leaves(str, self._types)}>"

    def _resumed(
        self, entropy: int, number: int, start: int, reader: tuple[int, ...] = ()
    ) -> PythonIterator[Any]:
        """The pass with that number, from element `start` on. The same arguments repeat it."""
        yield from self._opened(entropy, number, start, reader)[0]

    def _opened(
        self, entropy: int, number: int, start: int, reader: tuple[int, ...] = ()
    ) -> tuple[PythonIterator[Any], Callable[[], bool]]:
        """The same, with a function that tells whether its next element may be taken early."""
        pipe = self._pipe
        rest = pipe.elements(Pass(entropy, (number,), reader=reader), start)
        seen = (pipe.remote.arrays(*x) if pipe.remote else pipe.packed(x) for x in rest)
        return seen, lambda: background.may_take_early(pipe, rest)

    def _local(self, step: str) -> Pipe:
        if self._pipe.remote:
            raise UnimplementedError(
                f"`{step}` would bring a Ray dataset's rows to the driver. Do it in Ray Data, "
                "before Dataset.from_ray."
            )
        return self._pipe


class ImageFolder(Dataset):
    """What `Dataset.from_image_folder` gives."""

    def __init__(self, pipe: Pipe, class_names: list[str]) -> None:
        super().__init__(pipe)
        self.class_names = class_names
