"""The `dataflow` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from dataflow import __version__
from dataflow.errors import DataflowError


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="dataflow")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    # Every module here is imported for every command, so each leaves heavy imports to its `run`.
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            command = commands.add_parser(found.name, help=module.__doc__)
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.configure(command)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except DataflowError as error:
        print("dataflow: " + " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
