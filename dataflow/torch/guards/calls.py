"""What a call does to old objects, where the code that it runs is native or is not watched."""

import collections
import contextvars
import functools
import itertools
import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dataflow.torch.guards.access import Access, is_present
from dataflow.torch.guards.code import Role, module_role, users_line
from dataflow.torch.guards.kinds import (
    Kind,
    class_attribute,
    kind_of,
    members,
    namespace,
    native_base,
    overrides,
)
from dataflow.torch.guards.places import ContextValue, Place, Probe
from dataflow.torch.guards.refusals import DO_IT_OUTSIDE, PASS_IT_IN, once_only
from dataflow.torch.guards.symbols import Symbols
from dataflow.torch.guards.unread import is_unread
from dataflow.torch.internals import script_attributes

# While a step is traced, the name `print` has a function that defers it.
_PRINT = print
_MEMOISED = type(functools.cache(len))
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)
_IGNORING = frozenset(map(id, (id, callable, issubclass, super, types.MethodType, property)))
_ITERATING = frozenset(
    map(
        id,
        (
            *(iter, next, list, tuple, set, frozenset, dict, enumerate, zip, reversed, map, filter),
            *(itertools.chain, itertools.islice, collections.OrderedDict, collections.deque),
        ),
    )
)
_OPERATORS = {
    id(operator.getitem): "__getitem__",
    id(operator.setitem): "__setitem__",
    id(operator.delitem): "__delitem__",
}
# The native modules that reach outside the process's objects, and their functions that do not.
_OUTSIDE = {
    **dict.fromkeys(("time", "posix", "nt", "select", "resource"), PASS_IT_IN),
    **dict.fromkeys(("io", "_io", "_socket", "_posixsubprocess", "_sqlite3"), DO_IT_OUTSIDE),
}
_HARMLESS = frozenset(
    {
        "fspath",
        "getpid",
        "cpu_count",
        "uname",
        "_path_normpath",
        "text_encoding",
        "StringIO",
        "BytesIO",
    }
)
_BLIND_METHODS = ("__get__", "__init__", "__new__", "__instancecheck__", "__subclasscheck__")
_CHANGEABLE = (Kind.DICT, Kind.COLLECTION)
_CLOCKS = ("now", "utcnow", "today")
_THREADS = ("start_new_thread", "start_joinable_thread")


class Calls:
    def __init__(self, access: Access, symbols: Symbols) -> None:
        self._access, self._ledger, self._symbols = access, access.ledger, symbols
        # The `lru_cache` whose call is under way, and its arguments.
        self.memoised: tuple[Any, Sequence[Any]] | None = None
        # The attributes of each TorchScript module, as they were when a line called it.
        self.scripts: list[tuple[Place, Any, tuple[str, int]]] = []
        # An attribute that `Module.__setattr__` is about to store, and its value's term.
        self.assigning: tuple[Place, Any] | None = None

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        cls = type(function)
        if cls is types.FunctionType:
            self._python(function, args, kwargs)
        elif cls is types.MethodType:
            self.call(function.__func__, [function.__self__, *args], kwargs)
        elif cls in _UNBOUND and args:
            self._method(function.__name__, args[0], args[1:], kwargs)
        elif cls in _BOUND and not _is_function(function):
            self._method(function.__name__, function.__self__, args, kwargs)
        elif cls is functools.partial:
            self._ledger.read_whole(function.keywords)
            self.call(function.func, [*function.args, *args], function.keywords | kwargs)
        elif cls is _MEMOISED:
            self.memoised = function, [*args, *kwargs.values()]
        elif cls is torch.ScriptMethod:
            self._script(function.owner, [*args, *kwargs.values()])
        elif kind_of(function) is Kind.CLASS:
            self._construct(function, args, kwargs)
        elif overrides(function, "__call__"):
            self._read(self._access.inherited(cls, "__call__"))
            self.call(class_attribute(cls, "__call__"), [function, *args], kwargs)
        else:
            self._native(function, args, kwargs)

    def _python(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        # A decorator of PyTorch's, such as `no_grad`, only hands its arguments on.
        while True:
            module = function.__globals__.get("__name__")
            wrapped = vars(function).get("__wrapped__")
            if module_role(module) is not Role.SKIPPED or type(wrapped) is not types.FunctionType:
                break
            function = wrapped
        if module_role(module) in (Role.SKIPPED, Role.MUTED):
            self._ledger.consume([*args, *kwargs.values()])
        elif function is torch.save or function is torch.load:
            raise once_only(f"calls torch.{function.__name__}", DO_IT_OUTSIDE)
        elif module == "queue" and args and self._ledger.is_old(args[0]):
            raise once_only(f"uses the queue {self._ledger.name(args[0])}", DO_IT_OUTSIDE)

    def _script(self, module: torch.ScriptModule, values: Sequence[Any]) -> None:
        """TorchScript keeps a module's attributes in its own memory, and runs no Python."""
        self._ledger.consume(values)
        place = Probe(module, _script_attributes, "an attribute of a TorchScript module")
        self.scripts.append((place, self._ledger.read(place), users_line()))

    def _construct(self, cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        initialiser = class_attribute(cls, "__init__")
        if type(initialiser) is types.FunctionType:
            self._read(self._access.inherited(cls, "__init__"))
            self._python(initialiser, [None, *args], kwargs)
        elif type(class_attribute(cls, "__new__")) is not staticmethod:
            self._native(cls, args, kwargs)

    def _native(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        key = id(function)
        if key in _IGNORING:
            return
        if key in _ITERATING:
            if function in (map, filter, iter) and len(args) > 1:
                self.call(args[0], (), {})
            for value in args:
                self._access.iterate(value)
        elif key in _OPERATORS and args:
            self._method(_OPERATORS[key], args[0], args[1:], kwargs)
        elif not self._builtin(function, args):
            self._require_pure(function)
            self._hand_over([*args, *kwargs.values()])

    def _builtin(self, function: Any, args: Sequence[Any]) -> bool:
        """Follows a function that looks at less than all of its arguments, if this is one."""
        access, first = self._access, args[0] if args else None
        named = len(args) > 1 and isinstance(args[1], str)
        if function is isinstance or function is type:
            self._symbols.inspected(*args[:2])
        elif function is len:
            access.measure(first)
        elif function is bool:
            access.test(first)
        elif function is getattr and named:
            self._read(access.attribute(first, args[1]))
        elif function is hasattr and named:
            if place := access.attribute(first, args[1]):
                self._ledger.ask(is_present, place)
        elif (function is setattr or function is delattr) and named:
            if not overrides(first, f"__{function.__name__}__"):
                self._set_attribute(first, args[1])
        elif function is vars:
            access.attribute(first, "__dict__")
        elif type(function) is operator.attrgetter:
            for path in function.__reduce__()[1]:
                self._follow(first, path)
        elif function is str or function is repr or function is format:
            self._symbols.formatted(first, function is format and len(args) > 1)
            self._ledger.consume(args)
        else:
            return False
        return True

    def _follow(self, owner: Any, path: str) -> None:
        for name in path.split("."):
            self._read(self._access.attribute(owner, name))
            owner = getattr(owner, name, None)

    def _method(self, name: str, owner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        kind, first = kind_of(owner), args[0] if args else None
        if name == "__getattribute__" and isinstance(first, str):
            self._read(self._access.attribute(owner, first))
        elif name in ("__setattr__", "__delattr__") and isinstance(first, str):
            self._set_attribute(owner, first)
        elif name in ("__reduce_ex__", "__reduce__", "__getstate__"):
            self._ledger.read_whole(owner)
            self._ledger.read_whole(namespace(owner))
        elif name == "__getitem__" and args and kind in _CHANGEABLE:
            self._read(self._access.load_item(owner, first))
        elif name == "__setitem__" and len(args) == 2 and kind in _CHANGEABLE:
            self._write(self._access.item_target(owner, *args))
        elif name == "__delitem__" and args and kind in _CHANGEABLE:
            self._access.delete_item(owner, first)
        elif kind is Kind.DICT or type(owner) is types.MappingProxyType:
            self._dict_method(name, owner, args, kwargs)
        elif kind is Kind.COLLECTION:
            self._collection_method(name, owner, args)
        elif type(owner) is contextvars.ContextVar and self._ledger.is_old(owner):
            place = ContextValue(owner, None, self._ledger.name(owner))
            self._ledger.read(place)
            if name != "get":
                self._ledger.write(place)
        elif name not in _BLIND_METHODS:
            self._require_pure_method(name, owner, args)
            if name == "format" and type(owner) is str:
                for value in (*args, *kwargs.values()):
                    self._symbols.formatted(value, ":" in owner)
            self._hand_over([owner, *args, *kwargs.values()])

    def _dict_method(
        self, name: str, mapping: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        access, ledger = self._access, self._ledger
        if name in ("update", "__init__"):
            for value in args:
                access.iterate(value)
        if type(mapping) is types.MappingProxyType and name != "get":
            ledger.consume([mapping])
        elif args and name in ("get", "pop", "setdefault"):
            if place := access.item(mapping, args[0]):
                ledger.read(place)
                if name != "get":
                    ledger.write(place)
        elif not ledger.is_old(mapping):
            return
        elif args and name == "__contains__":
            access.contains(mapping, args[0])
        elif name == "update" and all(kind_of(value) is Kind.DICT for value in args):
            for source in (*args, kwargs):
                for key, _ in members(source):
                    self._write(access.item(mapping, key))
        else:
            self._whole_method(name, mapping)

    def _collection_method(self, name: str, items: Any, args: Sequence[Any]) -> None:
        adding = name in ("append", "add") and len(args) == 1
        extending = name in ("extend", "update") and len(args) == 1
        if not adding:
            for value in args:
                self._access.iterate(value)
        if not self._ledger.is_old(items):
            return
        if adding:
            self._ledger.track(items).added.append(args[0])
        elif extending:
            self._access.extend(items, args[0])
        else:
            self._whole_method(name, items)

    def _whole_method(self, name: str, container: Any) -> None:
        if name == "clear":
            self._ledger.clear(container)
        elif name == "__len__":
            self._access.measure(container)
        else:
            self._ledger.read_whole(container)

    def _set_attribute(self, owner: Any, name: str) -> None:
        if place := self._access.attribute_target(owner, name):
            term = None
            if self.assigning and self.assigning[0].identity == place.identity:
                term, self.assigning = self.assigning[1], None
            self._ledger.write(place, term)

    def _hand_over(self, values: Sequence[Any]) -> None:
        for value in values:
            if is_unread(value):
                value.read()
            if kind_of(value) is Kind.OPAQUE and self._ledger.is_old(value):
                self._access.refuse_opaque(value)
        self._ledger.consume(values)

    def _read(self, place: Place | None) -> None:
        if place:
            self._ledger.read(place)

    def _write(self, place: Place | None) -> None:
        if place:
            self._ledger.write(place)

    @staticmethod
    def _require_pure(function: Any) -> None:
        module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
        if function is _PRINT:
            raise once_only("calls print by another name", "Call it as `print`.")
        if (
            function is input
            or function is np.fromfile
            or (module == "_thread" and name in _THREADS)
        ):
            raise once_only(f"calls {name}", DO_IT_OUTSIDE)
        if module in _OUTSIDE and name not in _HARMLESS:
            shown = name if name == "open" else f"{'os' if module == 'posix' else module}.{name}"
            raise once_only(f"calls {shown}", _OUTSIDE[module])
        if module in ("numpy.random", "numpy.random.mtrand") and name in ("seed", "sample", "ranf"):
            raise once_only(f"calls numpy.random.{name}", PASS_IT_IN)

    @staticmethod
    def _require_pure_method(name: str, owner: Any, args: Sequence[Any]) -> None:
        if kind_of(owner) is Kind.CLASS:
            if name in _CLOCKS and native_base(owner).__module__ == "datetime":
                raise once_only(f"calls {owner.__name__}.{name}", PASS_IT_IN)
        elif name in ("tofile", "dump") and kind_of(owner) is Kind.ARRAY:
            raise once_only("writes an array to a file", DO_IT_OUTSIDE)
        elif name == "seed" and all(value is None for value in args):
            raise once_only("seeds a random generator from the system", PASS_IT_IN)
        elif name == "manual_seed" and type(owner) is type(torch.default_generator):
            raise once_only(
                "seeds a generator", "Make it inside with torch.Generator(), or seed it outside."
            )


def _script_attributes(module: torch.ScriptModule) -> tuple[Any, ...]:
    def frozen(value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            return tuple(map(frozen, members(value)))
        return value if kind_of(value) in (Kind.ATOM, Kind.TENSOR) else None

    return frozen(script_attributes(module))


def _is_function(builtin: Any) -> bool:
    """A native function's `__self__` may be its module, or a record that its binding keeps."""
    owner = builtin.__self__
    is_class = kind_of(owner) is Kind.CLASS
    return not is_class and class_attribute(type(owner), builtin.__name__) is None
