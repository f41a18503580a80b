"""One case: a random model in a random setting, against the NumPy evaluator.

Results may differ by rounding, which a graph can magnify without bound: a tie in a sort is enough.
So where they differ by more than a little, the evaluator runs again with each float nudged by a
rounding error, and a result may then stray as far as those runs show that it can.
"""

import json
import os
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

import dataflow as df
from dataflow.primitives.base import Primitive
from placement.targets.half import widen
from tests.dataflow.oracle import Oracle
from tests.system.campaign.models import RandomModel
from tests.system.campaign.settings import Setting

_UNOPTIMISED = {"DATAFLOW_DISABLE": "simplify,unroll,held_values"}
_ROUNDINGS_ALLOWED = 100
_STEP = 1e-8
_NUDGED_RUNS = 6
_TIMES_THE_SPREAD = 10


def check(sort, seed, without=()):
    """Raises if the case fails. Otherwise it says how it passed."""
    setting = Setting.drawn(sort, seed)
    with df.Graph().as_default(), warnings.catch_warnings(action="ignore"):
        model = RandomModel(seed, setting.names, setting.asking_share, without)
        try:
            return _verdict(setting, model)
        except Exception as error:
            leaving = f" --without {' '.join(map(str, without))}" if without else ""
            rerun = f"Rerun it: python -m tests.system.campaign {sort} --seed {seed}{leaving}"
            error.add_note(
                "\n".join([str(setting), str(model.draft.dtype), *model.described, rerun])
            )
            raise


def _verdict(setting, model):
    with setting.environment():
        ours = _within_limit(setting, model) or _session_outcomes(setting, model)
    with mock.patch.dict(os.environ, _UNOPTIMISED):
        if model.draft.is_smooth and model.draft.dtype is df.float64:
            _check_slope(model)
        expected = _outcomes(Oracle(), model)
        if not _difference(ours, expected, []):
            return "agreed"
        nudged = [_outcomes(Oracle(rewrite=_Nudger(n)), model) for n in range(_NUDGED_RUNS)]
    assert not (difference := _difference(ours, expected, nudged)), difference
    return "agreed within the spread of rounding"


def _within_limit(setting, model):
    """The outcomes with less memory than the first step would like. None if a run is refused."""
    if setting.memory_share is None:
        return None
    with replace(setting, transport=None).open() as session:
        plan = json.loads(session.plan(model.runs[0].fetches, model.runs[0].feeds).to_json())
    limit = int(max(x["peak_bytes"] for x in plan["devices"]) * setting.memory_share) + 1
    with suppress(df.errors.ResourceExhaustedError):
        return _session_outcomes(setting, model, limit)


def _session_outcomes(setting, model, memory_limit=None):
    with setting.open(memory_limit) as session:
        return _outcomes(session, model)


def _check_slope(model):
    """The evaluator runs the same gradient ops as the devices, so those need another judge."""
    rng, feeds = np.random.default_rng(0), model.runs[0].feeds
    direction = {x: rng.normal(size=x.shape.as_list()) for x in model.gradients}
    gradients = Oracle().run(model.gradients, feeds)
    slope = sum(np.vdot(gradients[x], direction[x]) for x in direction)

    def loss(distance):
        oracle = Oracle()
        for x, step in direction.items():
            oracle.state[x.op.name] = oracle.read(x.op.name) + distance * step
        return oracle.run(model.loss, feeds)

    below, here, above = map(loss, (-_STEP, 0, _STEP))
    # At a kink or a jump, the two sides disagree.
    allowed = 1e-5 * (1 + abs(slope)) + 10 * abs(above - 2 * here + below) / _STEP
    measured = (above - below) / (2 * _STEP)
    assert not abs(slope - measured) > allowed, f"The slope is {measured}, not {slope}."


def _outcomes(session, model):
    """Every run's fetches by name. A run with a bad index has the name of its error instead."""
    outcomes = {}
    for run in model.runs:
        try:
            values = session.run(run.fetches, run.feeds)
        except df.errors.InvalidArgumentError as error:
            if "bad index" not in run.name:
                raise
            values = {type(error).__name__: True}
        outcomes |= {f"{run.name}, {x}": np.asarray(y) for x, y in values.items() if y is not None}
    return outcomes


def _difference(ours, expected, nudged):
    """The first that rounding does not explain, in words."""
    if ours.keys() != expected.keys():
        return f"Only one side has {sorted(ours.keys() ^ expected.keys())}."
    for name, wanted in expected.items():
        found, others = ours[name], [each.get(name) for each in nudged]
        if any(x is None or x.shape != wanted.shape for x in others):
            continue
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}."
        allowed = _TIMES_THE_SPREAD * max((_distance(x, wanted) for x in others), default=0)
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            allowed += _ROUNDINGS_ALLOWED * np.finfo(wanted.dtype).eps * largest
        if (distance := _distance(found, wanted)) > allowed:
            return f"{name} is off by {distance:.3g}, where {allowed:.3g} is allowed."
    return None


def _distance(a, b):
    differs = (a != b) & ~((a != a) & (b != b))
    gaps = np.abs(a[differs].astype(float) - b[differs])
    return np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0)


@dataclass(frozen=True, eq=False)
class _Nudged(Primitive):
    exact: Primitive
    rng: np.random.Generator

    def evaluate(self, *operands):
        result = np.asarray(self.exact.evaluate(*operands))
        if result.dtype.kind != "f":
            return result
        nudge = self.rng.integers(-2, 3, result.shape) * float(np.finfo(result.dtype).eps)
        # Counts and masks are exact on every device.
        return np.where(result == np.round(result), result, result * (1 + nudge))


class _Nudger:
    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)

    def __call__(self, computation):
        new = {}
        for node in widen(computation).nodes:
            primitive = node.primitive
            if node.inputs and not primitive.effect and _rounds(node):
                primitive = _Nudged(primitive, self._rng)
            inputs = tuple(new[x] for x in node.inputs)
            new[node] = replace(node, primitive=primitive, inputs=inputs)
        return computation.with_nodes(new.values())


def _rounds(node):
    """Whether it does arithmetic. A maximum, say, must stay equal to the element that it is."""
    primitive = getattr(node.primitive, "combine", None) or node.primitive
    selects = primitive.kind in ("maximum", "minimum", "select", "copy", "negative", "abs")
    return node.type.dtype.is_floating and not (primitive.moves_only or selects)
