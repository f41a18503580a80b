"""Stands for text among the arguments, so that a step which only carries it is traced once."""

from functools import cache
from typing import Any, NoReturn

_OPERATORS = """add bool contains delitem eq format ge getitem gt hash iadd iter le len lt mod mul
    ne radd reduce_ex repr reversed rmod rmul setitem str"""


class Read(BaseException):
    """The step needs the text itself. No handler of the step's own takes this for an error."""


class Unread:
    """To `isinstance` it is a string, a list or a tuple. Any other use raises `Read`."""

    __slots__ = ("is_read",)

    def __init__(self) -> None:
        self.is_read = False

    def read(self, *_: Any) -> NoReturn:
        self.is_read = True
        raise Read

    def __getattr__(self, name: str) -> Any:
        if hasattr(self.__class__, name):
            self.read()
        raise AttributeError(name)


def stand_in(text: Any) -> Unread:
    kind: type = type(text)
    return _class_for(kind)()


def is_unread(value: Any) -> bool:
    return issubclass(type(value), Unread)


@cache
def _class_for(kind: type) -> type[Unread]:
    methods = {f"__{name}__": Unread.read for name in _OPERATORS.split()}
    return type("Unread", (Unread,), {**methods, "__slots__": (), "__class__": kind})
