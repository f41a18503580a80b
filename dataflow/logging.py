"""A script's own messages, on the standard logger named "dataflow.script"."""

import logging
from logging import DEBUG, ERROR, FATAL, INFO, WARN

from dataflow.api.namespaces import publish

__all__ = [
    "DEBUG",
    "ERROR",
    "FATAL",
    "INFO",
    "WARN",
    "debug",
    "error",
    "get_verbosity",
    "info",
    "set_verbosity",
    "warn",
    "warning",
]

_logger = logging.getLogger("dataflow.script")
debug, info, error = _logger.debug, _logger.info, _logger.error
warn = warning = _logger.warning


def get_logger() -> logging.Logger:
    """The logger behind `df.logging`. It writes to standard error, unless logging is set up."""
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())
    return _logger


def set_verbosity(v: int | str) -> None:
    """Show messages of this level and above."""
    get_logger().setLevel(v)


def get_verbosity() -> int:
    """The lowest level that is shown."""
    return _logger.getEffectiveLevel()


publish(__name__)
