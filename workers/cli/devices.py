"""List the devices, having run a kernel on each."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", help="a Ray cluster to join: 'auto' or HOST:PORT")
    parser.add_argument("--json", action="store_true", help="print a JSON list of devices")


def run(arguments: argparse.Namespace) -> None:
    from workers.devices import describe, find_hosts
    from workers.discovery.survey import INSTALL_ADVICE

    hosts = find_hosts(arguments.address, afresh=True)
    devices = [device for host in hosts for device in describe(host)]
    if arguments.json:
        fields = [{k: v for k, v in asdict(device).items() if k != "pid"} for device in devices]
        print(json.dumps(fields, indent=2))
    else:
        rows = [("NAME", "DRIVER", "MODEL", "HOST", "MEMORY", "FLOAT64")]
        for x in devices:
            memory = f"{x.memory / 2**30:.1f} GiB"
            rows.append((x.name, x.driver, x.model, x.host, memory, "yes" if x.float64 else "no"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    notes = sys.stderr if arguments.json else sys.stdout
    for host in hosts:
        where = f" on {host.name}" if host.node else ""
        if host.fault:
            print(f"Passed over the host {host.name}: {host.fault}.", file=notes)
        for library, why in host.survey.passed_over:
            print(f"Passed over {library}{where}: {why}.", file=notes)
        if any(device.driver == "numpy" for device in describe(host)):
            print(f"No OpenCL driver for the CPU works{where}. {INSTALL_ADVICE}", file=notes)
