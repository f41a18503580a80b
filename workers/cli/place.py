"""Run the placer that Session uses on given costs, with no devices, and print the schedule."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

from dataflow.errors import DataflowError, InvalidArgumentError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", type=Path, metavar="PROBLEM.json")
    parser.add_argument(
        "--seconds", type=float, default=2.0, metavar="S", help="the most to search (default: 2)"
    )


def run(arguments: argparse.Namespace) -> None:
    from dataflow.support import stored
    from placement.placer.search.files import parse

    if not 0 <= arguments.seconds < math.inf:
        raise InvalidArgumentError(f"--seconds is a number from 0 up, not {arguments.seconds}.")
    with stored.reading(arguments.problem):
        data = stored.json_bytes(arguments.problem)
        try:
            answer = parse(data).answer(arguments.seconds)
        except DataflowError as error:
            raise type(error)(f"{arguments.problem}: {error}") from None
    print(json.dumps(answer))
