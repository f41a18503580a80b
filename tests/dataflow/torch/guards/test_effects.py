"""What a function does to Python's objects happens at each call, or is refused and undone."""

import collections
import contextlib
import datetime
import functools
import heapq
import io
import itertools
import logging
import queue
import random
import signal
import sys
import time
import types
import uuid
import warnings

import numpy as np
import pytest
import torch

import dataflow as df
from tests.dataflow.torch.guards.tracing import Traced


class State(torch.nn.Module):
    made = 0

    def __init__(self):
        super().__init__()
        self.count, self.items, self.table, self.seen = 0, [], {"n": 0}, set()
        self.recent, self.tally = collections.deque(maxlen=3), collections.defaultdict(list)
        self.array, self.cell = np.zeros(2), [0]

    def summary(self):
        return repr({k: v for k, v in vars(self).items() if not k.startswith("_")})


# Each step, and the most traces that eight calls of it may take.
STEPS = [
    ("s.count += 1", 1),
    ("s.count = s.count * 2 + 1", 1),
    ("for _ in range(1100): s.cell[0] += 1", 8),
    ("s.table['n'] -= 0.5", 2),
    ("s.cell[0] += 2", 1),
    ("s.count += 1\nif s.count % 4 == 0: s.items.append('update')", 2),
    ("s.count += 1\ns.count += s.table['n'] + 1\ns.table['n'] += 1", 1),
    ("s.count, s.table['n'] = s.table['n'] + 1, s.count + 2", 8),
    ("s.count += 1\ns.items.append(s.count)", 8),
    ("s.items.append({'a': [1]})\ns.items[-1]['a'].append(2)", 1),
    ("s.items += [1, 2]", 1),
    ("s.items.extend(x for x in (1, 2))", 8),
    ("s.items.insert(0, len(s.items))", 8),
    ("s.items.clear()\ns.items.append(1)\ns.count = sum(s.items)", 1),
    ("s.items[:] = [s.items is None]\ns.items.append(1)\ns.count = sum(s.items[:])", 1),
    ("del s.items[:]\ns.items.append(1)\ns.items[1:] = s.cell", 1),
    ("s.items.append(1)\ns.count = len(s.items)\ns.items.pop()", 1),
    ("heapq.heappush(s.items, -len(s.items))", 8),
    ("s.recent.append(1)\ns.seen.add(1)", 1),
    ("s.tally['loss'].append(1)", 2),
    ("s.table.setdefault('losses', []).append(1)", 2),
    ("s.table.update(a=1, b=[2])", 1),
    ("s.table.update([('a', len(s.table))])", 3),
    ("s.table['n'] = s.table.pop('n') + 1", 8),
    ("s.table['t'] = 1\ndel s.table['t']", 1),
    ("s.array += 1", 8),
    ("s.array[1] += 1", 8),
    ("s.eval()", 1),
    ("s.last = types.SimpleNamespace(a=[1], b=torch.Size([2]))", 1),
    ("if not hasattr(s, 'cache'): s.cache = []\ns.cache.append(1)", 2),
]


@pytest.mark.filterwarnings("ignore:.*traced again")
@pytest.mark.parametrize(("source", "most"), STEPS)
def test_an_effect_happens_at_each_call(source, most):
    scope = {"heapq": heapq, "types": types, "torch": torch}
    exec("def step(s):\n " + source.replace("\n", "\n "), scope)
    ours, theirs, traced = State(), State(), Traced(scope["step"])
    for _ in range(8):
        traced(ours)
        scope["step"](theirs)
        assert ours.summary() == theirs.summary()
    assert traced.count <= most


COUNT = 0


def test_counters_of_every_scope_take_one_trace():
    local, first, made = 0, COUNT, State.made

    def step():
        global COUNT
        nonlocal local
        local += 1
        COUNT += 1
        State.made += 1

    traced = Traced(step)
    for _ in range(300):
        traced()
    assert (local, COUNT - first, State.made - made, traced.count) == (300, 300, 300, 1)


def test_a_list_that_is_only_appended_to_may_be_replaced():
    state = State()
    traced = Traced(lambda: state.items.append([]))
    for _ in range(3):
        earlier, state.items = state.items, []
        length = len(earlier)
        traced()
        traced()
        assert (state.items, len(earlier)) == ([[], []], length)
        assert state.items[0] is not state.items[1]
    assert traced.count == 1


def test_a_store_of_the_value_that_was_there_is_repeated():
    state = State()
    traced = Traced(state.train)
    traced()
    state.eval()
    traced()
    assert state.training


def test_an_object_made_once_stays_the_one_that_its_closure_has():
    state = State()

    def step():
        if not hasattr(state, "note"):
            notes = state.notes = []
            state.note = lambda: notes.append(1)
        state.note()

    traced = Traced(step)
    for _ in range(4):
        traced()
    assert state.notes == [1] * 4


def test_print_and_logging_happen_at_each_call(capsys, caplog):
    logger = logging.getLogger("steps")

    def step():
        print("one", 2, sep="-")
        print("error", file=sys.stderr)
        logger.info("step %d", 3)

    traced = Traced(step)
    traced()
    with caplog.at_level(logging.INFO):
        traced()
        traced()
    assert capsys.readouterr() == ("one-2\n" * 3, "error\n" * 3)
    assert [(x.getMessage(), x.filename) for x in caplog.records] == [
        ("step 3", "test_effects.py")
    ] * 2
    assert traced.count == 2


def test_a_step_reads_back_what_it_prints_to_its_own_buffer(capsys):
    def step():
        with contextlib.redirect_stdout(buffer := io.StringIO()):
            print("one")
        print("two", file=buffer)
        return buffer.getvalue()

    assert (Traced(step)(), capsys.readouterr().out) == ("one\ntwo\n", "")


def test_a_scheduler_steps_after_each_call():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    traced = Traced(lambda: scheduler.step())
    for _ in range(3):
        traced()
    assert (scheduler.get_last_lr(), traced.count) == ([0.125], 1)
    with pytest.raises(df.errors.UnimplementedError, match=r"after scheduler\.step\(\)"):
        Traced(lambda: (scheduler.step(), scheduler.get_last_lr()))()
    assert scheduler.last_epoch == 3


def test_what_libraries_do_once_is_done_once(caplog, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    warn_once = functools.cache(logging.getLogger("library").warning)
    mask = functools.cache(lambda size: torch.ones(size))

    def step():
        import colorsys

        warn_once("once")
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        return colorsys.ONE_THIRD, mask(2).shape, np.random.default_rng(0).random()

    traced = Traced(step)
    with pytest.warns(DeprecationWarning):
        assert traced() == traced() == step()
    assert (caplog.messages, traced.count) == (["once"], 1)
    assert type(mask(2)) is torch.Tensor


def test_a_signal_handler_is_no_part_of_the_step():
    times = []
    before = signal.signal(signal.SIGINT, lambda *_: times.append(time.time()))
    try:
        traced = Traced(lambda: signal.raise_signal(signal.SIGINT))
        traced()
        traced()
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(times) == 1


def caught():
    try:
        return time.time()
    except Exception:
        return 0


REFUSED = [
    ("random.random()", "random number"),
    ("random.randint(0, 5)", "random number"),
    ("random.shuffle([1, 2, 3])", "random number"),
    ("random.Random().random()", "seeds"),
    ("np.random.beta(1, 1)", "random number"),
    ("np.random.seed(0)", "random"),
    ("np.random.default_rng().random()", "urandom|random number"),
    ("generator.normal()", "random number with generator"),
    ("uuid.uuid4()", "os.urandom"),
    ("time.perf_counter()", "time.perf_counter"),
    ("datetime.datetime.now()", "datetime.now"),
    ("caught()", "time.time"),
    ("next(batches)", "advances the iterator batches"),
    ("[x for x in batches]", "advances the iterator batches"),
    ("list(zip(range(1), counter))", "advances the iterator counter"),
    ("next(loader)", "advances the iterator loader"),
    ("open(path, 'a')", "calls open"),
    ("path.write_text('a')", "calls open"),
    ("torch.save({}, path)", "calls torch.save"),
    ("np.ones(2).tofile(path)", "writes an array"),
    ("say('a')", "print by another name"),
    ("file.write('a')", "the file file"),
    ("jobs.put(1)", "the queue jobs"),
    ("torch.set_default_dtype(torch.float64)", "leaves the default dtype changed"),
]


@pytest.mark.parametrize(("source", "said"), REFUSED)
def test_what_cannot_be_repeated_is_refused_before_it_happens(source, said, tmp_path):
    state, path = State(), tmp_path / "new"
    with open(tmp_path / "log", "w") as file:
        scope = globals() | {
            "s": state,
            "path": path,
            "file": file,
            "say": print,
            "jobs": queue.Queue(),
        }
        scope |= {"batches": (x for x in range(3)), "counter": itertools.count()}
        scope |= {"generator": np.random.default_rng(0), "datetime": datetime, "uuid": uuid}
        scope |= {"loader": iter(torch.utils.data.DataLoader([1, 2]))}
        text = f"def step():\n s.count += 1; s.items.append(1); s.new = s.table.pop('n'); {source}"
        exec(compile(text, "train.py", "exec"), scope)
        before = state.summary(), random.getstate(), np.random.get_state()[2]
        with pytest.raises(
            df.errors.UnimplementedError, match=rf"\.py:\d+: the function .*({said})"
        ):
            Traced(scope["step"])()
    assert (state.summary(), random.getstate(), np.random.get_state()[2]) == before
    assert (next(scope["batches"]), next(scope["counter"]), next(scope["loader"])) == (0, 0, 1)
    assert not path.exists() and not (tmp_path / "log").read_text()
    assert torch.get_default_dtype() is torch.float32


def test_a_refusal_names_the_users_line():
    def step():
        random.gauss(0, 1)

    line = step.__code__.co_firstlineno + 1
    with pytest.raises(df.errors.UnimplementedError, match=f"test_effects.py:{line}: "):
        Traced(step)()
