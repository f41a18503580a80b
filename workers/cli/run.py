"""Run an ONNX model on arrays from .npy or .npz files, write its outputs, and report latency."""

from __future__ import annotations

import argparse
import os
import time
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

import dataflow as df
from dataflow.core.origin import Precision
from dataflow.errors import DataLossError, InvalidArgumentError, UnavailableError
from dataflow.support.stored import reading
from dataflow.support.writing import replacing

# What NumPy, and the zipfile module under it, raise on a damaged file.
_DAMAGE = (
    *(ArithmeticError, EOFError, MemoryError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(OSError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx")
    # With "*", argparse would take no input that follows an option.
    inputs = add(
        "inputs",
        nargs="+",
        default=[],
        metavar="INPUT",
        help="FILE.npz with arrays by name, NAME=FILE.npy, or FILE.npy for the next input",
    )
    inputs.required = False
    add("-o", "--output", type=Path, default=Path("outputs.npz"), help="default: outputs.npz")
    add("--devices", type=_devices, help="a count, or names such as GPU:0,CPU:0")
    add("--logdir", type=Path, help="record the run for the dashboard")
    add("--precision", choices=get_args(Precision), default="float32", help="of products' operands")
    add("--repeat", type=int, default=10, metavar="N", help="timed runs (default: 10)")
    add("--dynamic-batch", action="store_true", help="free the model's fixed batch size")


def run(arguments: argparse.Namespace) -> None:
    if arguments.repeat < 0:
        raise InvalidArgumentError(f"--repeat is a number from 0 up, not {arguments.repeat}.")
    files, output = list(map(_named, arguments.inputs)), arguments.output
    if not output.parent.is_dir() or output.is_dir():
        raise InvalidArgumentError(f"Cannot write {output}: it is no file in a folder.")
    for path in (arguments.model, *(path for _, path in files)):
        if os.path.exists(output) and os.path.exists(path) and output.samefile(path):
            raise InvalidArgumentError(f"The outputs would replace {path}. Name a file with -o.")
    try:
        from dataflow.onnx import load
    except ModuleNotFoundError as error:
        raise UnavailableError(str(error)) from None
    with df.Graph().as_default():
        model = load(arguments.model, trainable=False, dynamic_batch=arguments.dynamic_batch)
        if output.suffix == ".npy" and (count := len(model.outputs)) != 1:
            raise InvalidArgumentError(f"The model has {count} outputs. Write them to a .npz.")
        feeds = _feeds(model.inputs, files)
        strategy = None if arguments.devices in (None, 1) else df.distribute.AutoStrategy()
        options = {"devices": arguments.devices, "logdir": arguments.logdir}
        with df.Session(strategy=strategy, precision=arguments.precision, **options) as sess:
            times = []
            for _ in range(1 + arguments.repeat):
                start = time.perf_counter()
                outputs = sess.run(model.outputs, feeds)
                times.append(1e3 * (time.perf_counter() - start))
            devices = ", ".join(f"{device.name} ({device.driver})" for device in sess.devices)
    _write(output, outputs)
    for name, value in outputs.items():
        print(f"{name!r}: {value.dtype}{list(value.shape)}")
    print(f"Wrote {output}\nDevices: {devices}")
    print(f"First run, with planning and compiling: {times[0]:.1f} ms")
    if arguments.repeat:
        median, slow = np.percentile(times[1:], [50, 99])
        print(f"Latency over {len(times) - 1} runs: median {median:.2f} ms, p99 {slow:.2f} ms")


def _devices(text: str) -> int | list[str]:
    return int(text) if text.lstrip("-").isdecimal() else text.split(",")


def _named(given: str) -> tuple[str, Path]:
    """The input's name, if it is given, and the file. Either may have a "=" of its own."""
    cuts = [(given[:at], given[at + 1 :]) for at, letter in enumerate(given) if letter == "="]
    found = (cut for cut in (("", given), *cuts) if os.path.exists(cut[1]))
    name, path = next(found, cuts[0] if cuts else ("", given))
    return name, Path(path)


def _feeds(
    inputs: Mapping[str, df.Tensor], files: Sequence[tuple[str, Path]]
) -> dict[df.Tensor, np.ndarray]:
    named: list[tuple[str, np.ndarray]] = []
    unnamed: list[np.ndarray] = []
    for name, path in files:
        found = _read(path)
        if isinstance(found, dict) and name:
            raise InvalidArgumentError(f"{path} names its own arrays. Leave out '{name}='.")
        if isinstance(found, dict):
            # np.savez numbers the arrays that it is given without names.
            is_numbered = all(key == f"arr_{at}" not in inputs for at, key in enumerate(found))
            unnamed += found.values() if is_numbered else ()
            named += () if is_numbered else found.items()
        elif name or path.stem in inputs:
            named.append((name or path.stem, found))
        else:
            unnamed.append(found)
    arrays = dict(named)
    takes = "The model takes " + (
        ", ".join(f"{k!r} ({x._type})" for k, x in inputs.items()) or "none"
    )
    for number, (name, _) in enumerate(named):
        if name not in inputs or name in dict(named[:number]):
            problem = "is given twice" if name in inputs else "is no input"
            raise InvalidArgumentError(f"{name!r} {problem}. {takes}.")
    rest = [name for name in inputs if name not in arrays]
    if len(unnamed) != len(rest):
        few = len(unnamed) < len(rest)
        problem = f"No array is given for {rest[len(unnamed)]!r}" if few else "Too many arrays"
        raise InvalidArgumentError(f"{problem}. {takes}.")
    arrays.update(zip(rest, unnamed, strict=True))
    for name, x in inputs.items():
        if not x.shape.is_compatible_with(shape := arrays[name].shape):
            advice = " Try --dynamic-batch." * (bool(shape) and x._type.shape[1:] == shape[1:])
            raise InvalidArgumentError(f"The array for {name!r} is {list(shape)}. {takes}.{advice}")
    return {x: arrays[name] for name, x in inputs.items()}


def _read(path: Path) -> Any:
    """An array, or a dict of them."""
    with reading(path), path.open("rb") as file:
        try:
            found = np.load(file, allow_pickle=False)
            arrays = found if isinstance(found, np.ndarray) else dict(found)
        except _DAMAGE:
            arrays = None
    held = arrays.values() if isinstance(arrays, dict) else [arrays]
    if not all(isinstance(array, np.ndarray) for array in held):
        raise DataLossError(f"{path} is damaged, or is no .npy or .npz file of plain arrays.")
    return arrays


def _write(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    """`np.savez` takes names as keywords, so it cannot write an output called "file"."""
    # NumPy's files have no name for bfloat16.
    outputs = {k: x.astype(np.float32) if x.dtype == df.bfloat16 else x for k, x in outputs.items()}
    try:
        with replacing(path) as draft, draft.open("wb") as whole:
            if path.suffix == ".npy":
                np.save(whole, next(iter(outputs.values())), allow_pickle=False)
                return
            with zipfile.ZipFile(whole, "w") as archive:
                for name, value in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                        np.save(file, value, allow_pickle=False)
    except OSError as error:
        raise InvalidArgumentError(f"Cannot write {path}: {error.strerror}.") from None
