"""The errors that a program can catch. Each holds only its message, so it survives pickling."""

from dataflow.api.namespaces import publish

__all__ = [
    "DataLossError",
    "DataflowError",
    "DeadlineExceededError",
    "InvalidArgumentError",
    "NotFoundError",
    "OutOfRangeError",
    "ResourceExhaustedError",
    "UnavailableError",
    "UnimplementedError",
]


class DataflowError(Exception):
    """The base of every error that this package raises."""

    @property
    def message(self) -> str:
        """What went wrong, as text."""
        return str(self)


class InvalidArgumentError(DataflowError):
    """An op, a feed or a placement request is wrong."""


class NotFoundError(DataflowError):
    """A file, tensor or op does not exist."""


class OutOfRangeError(DataflowError):
    """An input has no more elements."""


class ResourceExhaustedError(DataflowError):
    """A device has too little memory."""


class UnavailableError(DataflowError):
    """A device, worker or host is missing or has died."""


class DeadlineExceededError(DataflowError):
    """A run took longer than the Session's timeout."""


class DataLossError(DataflowError):
    """A stored file is damaged."""


class UnimplementedError(DataflowError):
    """The request makes sense, but is not supported."""


class BadValueError(InvalidArgumentError, ValueError):
    """A wrong shape or argument. Users catch it as either of its bases."""


class BadTypeError(InvalidArgumentError, TypeError):
    """A wrong element type. Users catch it as either of its bases."""


class UnknownNameError(NotFoundError, KeyError):
    """A name that the graph does not hold. Users catch it as either of its bases."""

    __str__ = Exception.__str__


class FinalizedError(InvalidArgumentError, RuntimeError):
    """An op was added to a finalised graph. Users catch it as either of its bases."""


publish(__name__)
