"""Run the placer that Session uses on given costs, with no devices, and print the schedule."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

from dataflow.errors import InvalidArgumentError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", type=Path, metavar="PROBLEM.json")
    parser.add_argument(
        "--seconds", type=float, default=2.0, metavar="S", help="the most to search (default: 2)"
    )


def run(arguments: argparse.Namespace) -> None:
    from placement.search.files import parse

    if not 0 <= arguments.seconds < math.inf:
        raise InvalidArgumentError(f"--seconds is a number from 0 up, not {arguments.seconds}.")
    try:
        answer = parse(arguments.problem.read_bytes()).answer(arguments.seconds)
    except OSError as error:
        raise InvalidArgumentError(f"Cannot read {arguments.problem}: {error.strerror}.") from None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{arguments.problem}: {error}") from None
    print(json.dumps(answer))
