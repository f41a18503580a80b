"""A change to what a function read takes effect, and a change to anything else costs nothing."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import functools
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch

from tests.dataflow.torch.guards.tracing import Traced


class Box:
    def __init__(self, **values):
        vars(self).update(values)


class Slotted:
    __slots__ = ("other", "x")


@dataclasses.dataclass
class Config:
    x: int = 1
    sizes: list = dataclasses.field(default_factory=lambda: [1])


CASES = {}


def case(build):
    """It gives a function, a change to what that reads, and perhaps a change to something else."""
    CASES[build.__name__] = build
    return build


def setter(owner, name, value=2):
    return lambda: setattr(owner, name, value)


def storer(container, key, value=2):
    return lambda: operator.setitem(container, key, value)


@case
def closure():
    x = other = 1

    def change():
        nonlocal x
        x = 2

    def elsewhere():
        nonlocal other
        other = 2

    return lambda: x if x else other, change, elsewhere


@case
def global_of_a_helper_in_another_module():
    module = types.ModuleType("helpers")
    exec("SCALE = 1\ndef scaled(): return SCALE", vars(module))
    return lambda: module.scaled(), setter(module, "SCALE"), setter(module, "OTHER")


@case
def builtin_that_a_global_comes_to_hide():
    module = types.ModuleType("helpers")
    exec("def least(): return min(1, 2)", vars(module))
    return module.least, setter(module, "min", max)


@case
def deep_attribute():
    box = Box(a={"b": [Box(x=1, y=1), 5]})
    return lambda: box.a["b"][0].x, setter(box.a["b"][0], "x"), setter(box.a["b"][0], "y")


@case
def same_name_on_another_object():
    read, unread = Box(step=1), Box(step=1)
    read.trainer = unread
    return lambda: read.trainer and read.step, setter(read, "step"), setter(unread, "step")


@case
def class_attribute():
    class Base:
        x = 1

    class Derived(Base):
        pass

    return lambda: Derived().x, setter(Base, "x"), setter(Base, "y")


@case
def class_attribute_hidden_by_a_subclass():
    class Base:
        x = 1

    class Derived(Base):
        pass

    box = Derived()
    return lambda: box.x, setter(Derived, "x")


@case
def method_hidden_by_the_instance():
    class Model:
        def forward(self):
            return 1

    model = Model()
    return lambda: model.forward(), setter(model, "forward", lambda: 2)


@case
def method_reached_by_super():
    class Base:
        def f(self):
            return 1

    class Derived(Base):
        def f(self):
            return super().f()

    return Derived().f, setter(Base, "f", lambda self: 2)


@case
def call_method_replaced():
    class Model:
        def __call__(self):
            return 1

    model = Model()
    return lambda: model(), setter(Model, "__call__", lambda self: 2)


@case
def code_replaced_in_place():
    def helper():
        return 1

    return lambda: helper(), setter(helper, "__code__", (lambda: 2).__code__)


@case
def slot():
    box = Slotted()
    box.x = 1
    return lambda: box.x, setter(box, "x"), setter(box, "other")


@case
def property_():
    class Model:
        hidden = 1
        x = property(lambda self: self.hidden)

    model = Model()
    return lambda: model.x, setter(model, "hidden"), setter(model, "other")


@case
def custom_getattribute():
    class Aliased(Box):
        def __getattribute__(self, name):
            return super().__getattribute__("y" if name == "x" else name)

    box = Aliased(y=1)
    return lambda: box.x, setter(box, "y"), setter(box, "z")


@case
def getattr_with_a_default():
    box = Box()
    return lambda: getattr(box, "sc" + "ale", 1), setter(box, "scale"), setter(box, "other")


@case
def presence_of_an_attribute():
    box = Box(x=1)
    return lambda: hasattr(box, "x"), lambda: delattr(box, "x"), setter(box, "x")


@case
def attrgetter():
    box = Box(inner=Box(x=1))
    return lambda: operator.attrgetter("inner.x")(box), setter(box.inner, "x")


@case
def namespace_as_keywords():
    args = argparse.Namespace(x=1)
    return lambda: dict(**vars(args)), setter(args, "y")


@case
def dataclass_as_dict():
    config = Config()
    return lambda: dataclasses.asdict(config), lambda: config.sizes.append(2)


@case
def deep_copy():
    config = Config()
    return lambda: copy.deepcopy(config).sizes[0], storer(config.sizes, 0)


@case
def dict_entry():
    values = {"x": 1, "y": 1}
    return lambda: values.get("x"), storer(values, "x"), storer(values, "y")


@case
def renamed_key():
    weights = {"a": 1}
    return lambda: list(weights), lambda: weights.update(b=weights.pop("a"))


@case
def item_found_by_iterating():
    groups = [{"lr": 1, "steps": 0}, {"lr": 1}]
    return lambda: [x["lr"] for x in groups], storer(groups[0], "lr"), storer(groups[0], "steps")


@case
def item_taken_from_a_copy():
    boxes = {"a": Box(x=1)}
    return lambda: next(iter(list(boxes.values()))).x, setter(boxes["a"], "x")


@case
def item_moved_between_lists():
    first, second = [1, 2], [3, 4]

    def move():
        second.insert(0, first.pop())

    return lambda: (tuple(first), tuple(second)), move


@case
def nested_lists_read_natively():
    rows = [[1, 2], [3, 4]]
    return lambda: np.array(rows).sum().item(), storer(rows[1], 1)


@case
def last_item():
    losses = [1]
    return lambda: losses[-1], lambda: losses.append(2)


@case
def emptiness():
    losses = [1]
    return lambda: 1 if losses else 0, losses.clear, lambda: losses.append(2)


@case
def membership():
    frozen = {"a"}
    return lambda: "b" in frozen, lambda: frozen.add("b")


@case
def deque_():
    recent = collections.deque([1], maxlen=1)
    return lambda: sum(recent), lambda: recent.append(2)


@case
def array_changed_in_place():
    weights = np.ones(3)
    return lambda: float((weights * 2).sum()), storer(weights, 1)


@case
def part_of_an_array():
    table = np.ones((4, 3))
    return lambda: float(table[1].sum()), storer(table, (1, 2)), storer(table, (2, 2))


@case
def mutable_default():
    def helper(values=[1]):  # noqa: B006
        return values[0]

    return lambda: helper(), storer(helper.__defaults__[0], 0)


@case
def partial_():
    box = Box(x=1)
    return functools.partial(lambda box: box.x, box=box), setter(box, "x")


@case
def bound_method():
    class Trainer(Box):
        def step(self):
            return self.x

    trainer = Trainer(x=1)
    return trainer.step, setter(trainer, "x"), setter(trainer, "global_step")


@case
def under_no_grad():
    box = Box(x=1, history=[])
    step = torch.no_grad()(lambda box, history: box.x)
    return lambda: step(box, box.history), setter(box, "x"), lambda: box.history.append(1)


@case
def weak_reference():
    box = Box(x=1)
    reference = weakref.ref(box)
    return lambda: reference().x, setter(box, "x")


@case
def weak_proxy():
    box = Box(x=1)
    proxy = weakref.proxy(box)
    return lambda: proxy.x, setter(box, "x")


@case
def memoised_singleton():
    settings = functools.cache(lambda: Box(x=1))
    return lambda: settings().x, lambda: setattr(settings(), "x", 2)


@case
def thread_local():
    local = threading.local()
    return lambda: getattr(local, "x", 1), setter(local, "x"), setter(local, "y")


@case
def context_variable():
    variable = contextvars.ContextVar("x", default=1)
    return lambda: variable.get(), lambda: variable.set(2)


@case
def environment():
    name = "DATAFLOW_TEST_GUARDED"
    os.environ[name] = "1"
    return lambda: os.environ.get(name), lambda: os.environ.pop(name)


@case
def generator_and_handler():
    box = Box(x=1)

    def values():
        try:
            yield 0
            raise KeyError
        except KeyError:
            yield box.x

    return lambda: [*values()], setter(box, "x")


@case
def pattern():
    config = Config()

    def step():
        match config:
            case Config(x=1):
                return "one"

    return step, setter(config, "x")


@case
def more_names_than_a_byte_counts():
    box, names = Box(x=1), ", ".join(f"box.a{n} if not box else 0" for n in range(300))
    return eval(f"lambda: ({names}, box.x)", {"box": box}), setter(box, "x")


@case
def comparison():
    box = Box(step=1)
    return lambda: box.step % 4 == 0, setter(box, "step", 1000), setter(box, "step", 999)


@case
def equal_value_of_another_type():
    box = Box(x=1)
    return lambda: repr(box.x + 1), setter(box, "x", 1.0)


@case
def sign_of_zero():
    box = Box(x=0.0)
    return lambda: repr(box.x), setter(box, "x", -0.0), setter(box, "x", float("0"))


@case
def training_flag():
    model = torch.nn.Sequential(torch.nn.Dropout())
    return lambda: model[0].training, model.eval, setter(model, "history", [])


@case
def replaced_submodule():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    return lambda: model(torch.ones(2)).shape, storer(model, 0, torch.nn.Linear(2, 4))


@case
def forward_hook():
    model = torch.nn.Linear(2, 3)
    change = functools.partial(model.register_forward_hook, lambda module, x, y: y[:1])
    return lambda: model(torch.ones(2)).shape, change


@case
def requires_grad():
    model = torch.nn.Linear(2, 3)
    return lambda: model(torch.ones(2)).requires_grad, lambda: model.requires_grad_(False)


@pytest.mark.parametrize("name", CASES)
def test_a_change_takes_effect_only_if_it_was_read(name):
    function, change, *elsewhere = CASES[name]()
    traced = Traced(function)
    before = traced()
    for other in elsewhere:
        other()
    assert traced() == traced() == before
    assert traced.count == 1
    change()
    assert traced() == function() != before


def test_an_argument_that_is_an_object_is_guarded():
    config, traced = Config(), Traced(lambda config: config.x)
    assert traced(config) == 1
    config.x = 2
    assert traced(config) == 2


def test_going_back_to_an_earlier_value_reuses_its_trace():
    model = torch.nn.Dropout()
    traced = Traced(lambda: (model.training, torch.is_grad_enabled()))
    for training, grad in [(True, True), (False, True), (False, False)] * 3:
        with torch.set_grad_enabled(grad):
            model.train(training)
            assert traced() == (training, grad)
    assert traced.count == 3


def test_a_hook_on_a_parameter_and_what_it_reads_are_guarded():
    weight, box = torch.ones(2, requires_grad=True), Box(x=1)
    traced = Traced(lambda: weight.shape)
    traced()
    handle = weight.register_hook(lambda gradient: gradient * box.x)
    traced()
    handle.remove()
    traced()
    assert traced.count == 3


def test_repeated_tracing_warns_once_and_names_the_value():
    model = torch.nn.Sequential(collections.OrderedDict(head=torch.nn.Identity()))
    traced = Traced(lambda: model.head.label)
    with pytest.warns(UserWarning, match=r"model\.head\.label keeps changing") as caught:
        for number in range(20):
            model.head.label = str(number)
            assert traced() == str(number)
    assert len(caught) == 1


@pytest.mark.parametrize(("disabled", "all_single"), [("", False), ("bulk_guards", True)])
def test_only_guards_whose_places_change_are_asked_singly(disabled, all_single, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
    box = Box(step=1, x=1)
    traced = Traced(lambda: box.step > 0 and box.x)
    for box.step in range(1, 5):
        traced()
    names = {place.name for guard in traced.traces[0][0].check.singles for place in guard.places}
    assert names >= {"box.step", "box.x"} if all_single else names == {"box.step"}


def test_another_tracer_still_gets_its_events():
    box, lines = Box(x=1), []

    def step():
        torch.ones(2).sum()
        return box.x

    def tracer(frame, event, argument):
        if frame.f_code is step.__code__:
            lines.append((event, frame.f_lineno - step.__code__.co_firstlineno))
            return tracer
        return None

    traced, before = Traced(step), sys.gettrace()
    sys.settrace(tracer)
    try:
        traced()
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert lines == [("call", 0), ("line", 1), ("line", 2), ("return", 2)]
    box.x = 2
    assert traced() == 2


def test_a_debugger_that_starts_inside_hides_no_read():
    box, before = Box(x=1), sys.gettrace()

    def step():
        sys.settrace(None)
        return box.x

    traced = Traced(step)
    traced()
    box.x = 2
    assert traced() == 2
    sys.settrace(before)
