"""Write the dashboard of the runs under a folder as one file that opens offline."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from dataflow.errors import InvalidArgumentError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", type=Path, metavar="LOGDIR", help="a run, or a folder above runs")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.html")


def run(arguments: argparse.Namespace) -> None:
    from placement.dashboard.reader import Logs
    from placement.dashboard.report import report

    logs = Logs(arguments.logdir)
    html = report(logs)
    for each in logs.runs():
        for problem in (problem for journal in each.journals for problem in journal.problems):
            print(f"{each.name}: {problem}", file=sys.stderr)
    try:
        arguments.output.write_text(html, encoding="utf-8")
    except OSError as error:
        raise InvalidArgumentError(f"Cannot write {arguments.output}: {error.strerror}.") from None
    print(f"Wrote {arguments.output}")
