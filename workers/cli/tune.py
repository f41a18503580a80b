"""Measure which tiles multiply fastest on each of this host's GPUs, and remember them."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from dataflow.errors import BadValueError, UnavailableError

if TYPE_CHECKING:
    import pyopencl as cl


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds",
        type=float,
        default=120,
        help="for each model of GPU, after which no further kind of product is begun (default 120)",
    )
    parser.add_argument("--forget", action="store_true", help="go back to the estimates")


def run(arguments: argparse.Namespace) -> None:
    from workers.backends import tuning

    if not arguments.seconds >= 0:
        raise BadValueError(f"--seconds is zero or more, not {arguments.seconds}.")
    devices = {tuning.path_of(device): device for device in _gpus()}
    if not devices:
        print("This host has no GPU. A CPU's kernels need no tuning.")
    for path, device in devices.items():
        try:
            if arguments.forget:
                path.unlink(missing_ok=True)
                print(f"{device.name.strip()} uses the estimates.")
            else:
                _tune(device, arguments.seconds)
        except OSError as error:
            raise UnavailableError(
                f"Cannot write {path}: {error.strerror}. Set DATAFLOW_CACHE_DIR to another folder."
            ) from None


def _gpus() -> list[cl.Device]:
    from workers.devices import libraries, survey

    gpus = survey.survey(afresh=True).of_kind("GPU")
    # OpenCL's loader reads its settings as it starts.
    libraries.expose()
    from workers.devices import probe

    return [device for x in gpus if (device := probe.find(x.identity, x.version))]


def _tune(device: cl.Device, seconds: float) -> None:
    from workers.backends import search, tuning
    from workers.backends.opencl import target_of

    print(device.name.strip(), flush=True)
    target = target_of(device, "gpu")
    # What an earlier search had no time for comes first.
    done = {kind for kind, _, _ in tuning.load(device)}
    kinds = sorted(search.kinds_of(target), key=done.__contains__)
    for found in search.search(device, target, kinds, seconds):
        if not found:
            raise UnavailableError(
                f"{device.name.strip()} ran none of the tiles correctly at its full size, so it "
                "keeps the estimates."
            )
        kind, name, rate = max(found, key=lambda each: each[2])
        print(f"  {kind:20} {name:16} {rate:9.1f} GFLOP/s", flush=True)
        tuning.add(device, found)
    print(f"  Saved in {tuning.path_of(device)}")
