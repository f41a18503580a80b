"""Serve the dashboard of the runs under a folder: where each op went, why, and what it cost."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from dataflow.errors import InvalidArgumentError, NotFoundError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", type=Path, metavar="LOGDIR", help="a run, or a folder above runs")
    parser.add_argument("--host", default="127.0.0.1", metavar="H", help="(default: loopback)")
    parser.add_argument(
        "--port", type=int, default=6116, metavar="P", help="0 for any free one (default: 6116)"
    )


def run(arguments: argparse.Namespace) -> None:
    from placement.dashboard.page import installed
    from placement.dashboard.reader import Logs

    for package in ("starlette", "uvicorn", "easydot", "plotly"):
        installed(package)
    from placement.dashboard.server import is_loopback, listen, serve

    logs = Logs(arguments.logdir)
    if not logs.root.is_dir():
        raise NotFoundError(f"{logs.root} is not a folder. Give the logdir of a Session.")
    if not 0 <= arguments.port < 2**16:
        raise InvalidArgumentError(f"--port is a number from 0 to 65535, not {arguments.port}.")
    with listen(arguments.host, arguments.port) as listener:
        address, port = listener.getsockname()[:2]
        shown = f"[{address}]" if ":" in address else address
        if not is_loopback(address):
            print(
                "There is no password: all who can reach this port see the runs.", file=sys.stderr
            )
        if not logs.runs():
            print(
                f"There is no run under {logs.root} yet. Record one with df.Session(logdir=...), "
                "and it will appear.",
                file=sys.stderr,
            )
        print(f"The dashboard is at http://{shown}:{port}/ (Ctrl-C stops it)", flush=True)
        serve(logs, listener, arguments.host)
