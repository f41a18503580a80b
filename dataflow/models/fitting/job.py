"""What a `fit` is of, so that one is never resumed from the checkpoint of another."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

import dataflow
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.models.fitting.digests import digest
from dataflow.models.fitting.fingerprints import Fingerprint
from dataflow.models.fitting.sources import ArraySource
from dataflow.models.sharing import uses_of
from dataflow.models.tracing import Trace
from dataflow.primitives.sources import Constant
from dataflow.support import nest
from dataflow.train import get_global_step

if TYPE_CHECKING:
    from dataflow.models.fitting.loop import FitSettings
    from dataflow.models.model import Model

_MODEL, _LOSS, _STEP = "the model's layers", "the loss", "the optimiser's settings or frozen layers"


class Job(Struct):
    """Each of `facts` and `settings` is under the words that an error has for it.

    A setting may change while there are epochs left, as when the rate is lowered to train further.
    """

    release: str
    facts: dict[str, str]
    settings: dict[str, str]
    training: Fingerprint
    validation: Fingerprint | None

    def differences(self, other: Job, is_done: bool) -> list[str]:
        ours = self.facts | (self.settings if is_done else {})
        theirs = other.facts | other.settings
        # Another release may build the same model from other ops.
        unknown = () if self.release == other.release else (_MODEL, _LOSS, _STEP)
        found = [x for x in ours if x not in unknown and theirs.get(x, ours[x]) != ours[x]]
        # The step is built on all the rest.
        return [x for x in found if x != _STEP] or found


def described(
    model: Model, settings: FitSettings, trace: Trace
) -> tuple[dict[str, str], dict[str, str]]:
    """The facts and the settings of a `fit` whose first step is `trace`."""
    compiled, data, built = model._model_state.compiled, settings.data, trace.result[-1]
    others = others_used(model, [trace])
    names = {x.op.name: name for name, x in (own_variables(model) | others).items()}
    bare = {name: path.partition("=")[0] for name, path in names.items()}
    fed = {x.op: f"fed {number}" for number, x in enumerate(trace.inputs)}
    outputs = [x.op for x in nest.flatten(built.y_pred) if isinstance(x, Tensor)]
    known = fed | {op: f"output {number}" for number, op in enumerate(outputs)}
    facts = {
        _MODEL: digest(outputs, fed, bare),
        _LOSS: digest([built.loss.op], known, bare),
        "the optimiser": type(compiled.optimizer).__name__,
        "`class_weight`": str(sorted(settings.class_weight.items())),
    }
    adjustable = {
        _STEP: digest([built.step], known, names),
        "the metrics": str([re.sub(r"_\d+(?=_)", "", name) for name in compiled.result_names]),
        "the batch size or number of batches": str(getattr(data, "size", data.length)),
        "`steps_per_epoch`": str(settings.steps_per_epoch),
    }
    if isinstance(data, ArraySource):
        adjustable["`shuffle`"] = str(bool(data.shuffle))
    if settings.seed is not None:
        adjustable["the seed"] = str(settings.seed)
    return facts, adjustable


def release() -> str:
    return dataflow.__version__


def own_variables(model: Model) -> dict[str, Variable]:
    """The weights and the optimiser's state, under their names in a checkpoint."""
    weights = model._variables_by_path()
    state = model._model_state.compiled.optimizer._state({x: path for path, x in weights.items()})
    return weights | {f"@optimizer/{name}": x for name, x in state.items()}


def others_used(model: Model, traces: list[Trace]) -> dict[str, Variable]:
    """The steps' other variables, such as a rate, under names that a second run gives them too.

    A number that one starts from is part of its name, so an edit of that number takes effect.
    """
    graph, compiled = model._model_state.graph, model._model_state.compiled
    kept_otherwise = {*own_variables(model).values(), *compiled.accumulators.variables.values()}
    kept_otherwise |= {x for x in [get_global_step(graph)] if x is not None}
    named, taken = {}, Counter[str]()
    for x in _used(graph._variables, traces):
        if x not in kept_otherwise and not x._counts_runs:
            stem = re.sub(r"_\d+(?=/|$)", "", x.op.name)
            first = x.initial_value.op._primitive
            start = f"={first.value}" if isinstance(first, Constant) and x.shape == () else ""
            named[f"@variables/{stem}/{taken[stem]}{start}"] = x
            taken[stem] += 1
    return named


def counters(model: Model, traces: Mapping[str, list[Trace]]) -> dict[str, Variable]:
    """What counts the runs of each random op, by its place in a kind of step."""
    variables = model._model_state.graph._variables
    return {
        f"@random/{kind}/{number}/{place}": x
        for kind, listed in traces.items()
        for number, trace in enumerate(listed)
        for place, x in enumerate(x for x in _used(variables, [trace]) if x._counts_runs)
    }


def _used(variables: Mapping[str, Variable], traces: list[Trace]) -> list[Variable]:
    read, written = uses_of(op for trace in traces for op in trace.ops)
    return sorted((variables[name] for name in read | written), key=lambda x: x.op._index)
