"""Why a step cannot be traced as it stands."""

from dataflow.errors import UnimplementedError
from dataflow.torch.guards.code import innermost_line, users_line


class Retrace(Exception):
    """The step needs a plain value where it was given a stand-in. Trace it again."""


def refusal(what: str, way_out: str, line: tuple[str, int] | None = None) -> UnimplementedError:
    file, number = line or users_line()
    inner = line or innermost_line()
    inside = "" if inner == (file, number) else " That is in {}:{}.".format(*inner)
    return UnimplementedError(f"{file}:{number}: the function {what}. {way_out}{inside}")


def once_only(what: str, way_out: str) -> UnimplementedError:
    return refusal(f"{what}, which would happen only while it is traced", way_out)


PASS_IT_IN = "Do that outside the function, and pass the result as an argument."
DO_IT_OUTSIDE = "Return the values that it needs, and do it outside the function."
