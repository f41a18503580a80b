"""List the devices that work, and say why any other does not."""

from __future__ import annotations

import argparse
import json
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import metadata
from typing import TYPE_CHECKING, Any

import dataflow
from dataflow.errors import UnavailableError

if TYPE_CHECKING:
    from workers.devices.hosts import Host


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", help="a Ray cluster to join: 'auto' or HOST:PORT")
    parser.add_argument("--json", action="store_true", help="print a JSON list of devices")
    parser.add_argument(
        "--check",
        action="store_true",
        help="run each device's self-test again, and print every check's outcome",
    )


def run(arguments: argparse.Namespace) -> None:
    from workers.cluster.discovery import find_hosts
    from workers.devices.selection import describe
    from workers.devices.verdicts import failure

    hosts = find_hosts(arguments.address, afresh=True, retest=arguments.check)
    if arguments.json:
        listed = [x for host in hosts for x in _records(host, arguments.check)]
        print(json.dumps(listed, indent=2))
    else:
        rows = [("NAME", "DRIVER", "MODEL", "HOST", "MEMORY", "FLOAT64")]
        for x in (device for host in hosts for device in describe(host)):
            model, memory = x.model + " (integrated)" * x.integrated, f"{x.memory / 2**30:.1f} GiB"
            rows.append((x.name, x.driver, model, x.host, memory, "yes" if x.float64 else "no"))
        print(*_table(rows), *(_report(hosts) if arguments.check else ()), sep="\n")
    for note in (note for host in hosts for note in _notes(host)):
        print(note, file=sys.stderr if arguments.json else sys.stdout)
    failed = [x for host in hosts for x, y in host.survey.verdicts.items() if failure(y)]
    if arguments.check and failed:
        raise UnavailableError(f"The self-test failed on {' and on '.join(map(str, failed))}.")


def _records(host: Host, with_checks: bool) -> Iterator[dict[str, Any]]:
    """With checks, a device that a Session would not be offered is listed too, with no name."""
    from workers.devices.selection import DeviceInfo, offered

    named = {binding.hardware: DeviceInfo._of(binding) for binding in offered(host)}
    verdicts = host.survey.verdicts
    for x in {**named, **verdicts} if with_checks else named:
        facts = x.kind, x.driver, x.model, host.name, x.memory, x.float64
        record = asdict(named.get(x) or DeviceInfo("", *facts, integrated=x.integrated))
        del record["pid"]
        checks = {"version": x.version, "checks": host.survey.verdict_on(x)}
        yield record | checks if with_checks else record


def _report(hosts: Sequence[Host]) -> Iterator[str]:
    versions = [f"{name} {metadata.version(name)}" for name in ("numpy", "pyopencl")]
    yield f"\ndataflow-cl {dataflow.__version__}, {', '.join(versions)}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    for host in hosts:
        for device, verdict in host.survey.verdicts.items():
            kind = device.kind if device.simulated is None else "Simulated GPU"
            yield f"\n{kind} {device} on {host.name}, from {device.library}"
            yield from (f"  {line}" for line in _table(list(verdict.items())))
    yield ""


def _notes(host: Host) -> Iterator[str]:
    from workers.devices.selection import describe
    from workers.devices.survey import INSTALL_ADVICE

    where = f" on {host.name}" if host.node else ""
    if host.fault:
        yield f"Passed over the host {host.name}: {host.fault}."
    for library, why in host.survey.passed_over_otherwise():
        yield f"Passed over {library}{where}: {why}."
    for gpu in host.survey.unusable:
        yield f"On {host.name}: " * bool(where) + gpu.explanation
    if any(device.driver == "numpy" for device in describe(host)):
        yield f"No OpenCL driver for the CPU works{where}. {INSTALL_ADVICE}"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
