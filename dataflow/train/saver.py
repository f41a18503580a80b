"""Saves and restores variables, whatever devices and strategy hold them."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dataflow.core.graph import Graph, GraphKeys, get_default_graph
from dataflow.core.shapes import describe
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.data import iterators
from dataflow.errors import BadTypeError, BadValueError, InvalidArgumentError, NotFoundError
from dataflow.lowering.fills.fill import HostValue
from dataflow.ops.sizes import as_int
from dataflow.support.file_arrays import Array, FileArray, copy
from dataflow.support.progress import charged
from dataflow.support.stored import reading
from dataflow.support.writing import saving
from dataflow.train import checkpoints, wide_state
from dataflow.train.retention import Run
from dataflow.train.tensor_files import METADATA, Layout

# What a Session has saved or restored is its own, whichever Saver did it.
_RUNS: weakref.WeakKeyDictionary[Any, Run] = weakref.WeakKeyDictionary()


class HoldsVariables(Protocol):
    """What a Saver needs from a Session. Each call is atomic with respect to its runs."""

    @property
    def graph(self) -> Graph: ...

    def _read_variables(self, names: Collection[str]) -> dict[str, np.ndarray]: ...

    def _define_variables(self, names: Collection[str]) -> None:
        """Raise what reading them would."""

    def _copy_from_variables(self, arrays: Mapping[str, Array]) -> None: ...

    def _assign_variables(self, values: Mapping[str, HostValue]) -> None: ...


class Saver:
    """Writes and reads checkpoints.

    By default it covers the global variables, which include optimiser state and the step count,
    the state of every random op and the position of every iterator. `var_list` narrows that to
    some variables: a list, or a dict from the names to store them under. `max_to_keep` of None or
    0 keeps every checkpoint. Otherwise it counts those of this Saver, of this Session, and of the
    run that it resumed. A folder can be moved, whatever `save_relative_paths` says.

    A variable that is built after the Saver is saved too. It is restored only from a checkpoint
    that it was as late for, so a new head on a trained model starts afresh.
    """

    def __init__(
        self,
        var_list: Iterable[Variable] | Mapping[str, Variable] | None = None,
        *,
        max_to_keep: int | None = 5,
        name: str | None = None,
        save_relative_paths: bool = False,
    ) -> None:
        self._covers_graph = var_list is None
        if var_list is None:
            var_list = get_default_graph().get_collection(GraphKeys.GLOBAL_VARIABLES)
        self._variables = _by_name(var_list)
        self._built = time.time()
        self._last_run: Run | None = None
        self._keep = None if max_to_keep is None else as_int(max_to_keep)
        if self._keep is not None and self._keep < 0:
            raise BadValueError(f"`max_to_keep` cannot be negative, but it is {max_to_keep}.")

    @charged("saving")
    def save(
        self,
        sess: Any,
        save_path: str | os.PathLike[str],
        global_step: int | Tensor | None = None,
        *,
        metadata: Any = None,
        write_meta_graph: bool = True,
    ) -> str:
        """Write a checkpoint, and return its path: `save_path`, then "-" and any `global_step`.

        `metadata` is anything that JSON can hold; `restore` gives it back. The graph is never
        written, whatever `write_meta_graph` says: that is for `df.saved_model`.
        """
        prefix = Path(save_path)
        if os.fspath(save_path).endswith(os.sep) or prefix.name in ("", ".."):
            raise BadValueError(
                f"'{save_path}' is a folder. Add a name, as in '{prefix / 'model'}'."
            )
        step = sess.run(global_step) if isinstance(global_step, Tensor) else global_step
        path = prefix if step is None else prefix.with_name(f"{prefix.name}-{as_int(step)}")
        contents = self._contents(sess, metadata)
        run = self._run(sess)
        if self._last_run is not None:
            run.follow(self._last_run)
        checkpoints.write(path, prefix.name, contents, self._keep, run)
        self._last_run = run
        return str(path)

    def restore(self, sess: Any, save_path: str | os.PathLike[str]) -> Any:
        """Set the variables from a checkpoint, all or none, and return its metadata."""
        if save_path is None:
            raise BadValueError("There is no checkpoint to restore: the path is None.")
        counters = self._counters(sess)
        with checkpoints.opened(Path(save_path)) as checkpoint:
            if checkpoint.names.isdisjoint(self._variables) and ":graph" in checkpoint.names:
                raise NotFoundError(f"{save_path} is a saved model. Use df.saved_model.load.")
            tied = sess.graph._tied_weights if self._covers_graph else {}
            if apart := sorted(
                tied[x] for x in tied.keys() & checkpoint.names - self._variables.keys()
            ):
                raise InvalidArgumentError(
                    f"{save_path} holds {apart} as variables, and the graph computes them from the "
                    "weights that they copy. To restore them, list them in `trainable`."
                )
            later = {name: x for name, x in self._later(sess).items() if name in checkpoint.later}
            tensors = checkpoint.values(self._variables | later)
        values = _fitted(self._variables | later, tensors, save_path)
        counts = checkpoint.random_runs
        runs = {
            name: np.array(counts[op], np.int64) for name, op in counters.items() if op in counts
        }
        with reading(checkpoint.file):
            sess._assign_variables(values | runs)
            self._run(sess).note(checkpoint.file)
        if self._covers_graph:
            iterators.move_to(sess, checkpoint.iterators)
        return checkpoint.metadata

    def _run(self, sess: Any) -> Run:
        return _RUNS.setdefault(sess, Run(began=self._built))

    def _contents(self, sess: Any, metadata: Any) -> checkpoints.Contents:
        """The variables are read as it is written, straight into the file."""
        counters, later = self._counters(sess), self._later(sess)
        with saving("the variables"):
            sess._define_variables([*(x.op.name for x in self._variables.values()), *counters])
            later = {name: x for name, x in later.items() if _has_value(sess, name)}
        variables = self._variables | later
        counts = {name: np.empty((), np.int64) for name in counters}

        def fill(arrays: Mapping[str, FileArray]) -> None:
            targets = {variables[name].op.name: array for name, array in arrays.items()}
            sess._copy_from_variables(targets | counts)
            # A variable may be saved under several names.
            for name, array in arrays.items():
                if (filled := targets[variables[name].op.name]) is not array:
                    copy(filled, array)

        layouts = {name: Layout(x._type.shape, x.dtype.dtype) for name, x in variables.items()}
        runs = {op: counts[name] for name, op in counters.items()}
        positions = iterators.positions(sess) if self._covers_graph else {}
        return checkpoints.Contents(layouts, runs, metadata, positions, list(later), fill)

    def _later(self, sess: HoldsVariables) -> dict[str, Variable]:
        """Such as the state of an optimiser, or the weights of a layer at its first call."""
        found = sess.graph.get_collection(GraphKeys.GLOBAL_VARIABLES) if self._covers_graph else ()
        return {x.op.name: x for x in found if x.op.name not in self._variables}

    def _counters(self, sess: HoldsVariables) -> dict[str, str]:
        """The hidden variables that count random ops' runs, each with its op's name."""
        if any(variable.graph is not sess.graph for variable in self._variables.values()):
            raise BadValueError("The Saver's variables belong to another graph than the Session's.")
        if not self._covers_graph:
            return {}
        counters = (name for name, x in sess.graph._variables.items() if x._counts_runs)
        return {x: x.rpartition("/")[0] for x in counters}


def _has_value(sess: HoldsVariables, name: str) -> bool:
    """A variable has none while its initializer waits for a feed."""
    try:
        sess._define_variables([name])
    except InvalidArgumentError:
        return False
    return True


def _fitted(
    variables: Mapping[str, Variable], tensors: Mapping[str, Array], path: object
) -> dict[str, Array]:
    """The stored values, by the names of their variables."""
    missing, unlike, values = [], [], {}
    for name, variable in variables.items():
        array = wide_state.restored(variable, tensors.get(name))
        if array is None:
            missing.append(f"  '{name}' is {variable._type}, and not in the checkpoint")
        elif (array.dtype, array.shape) != (variable.dtype.dtype, variable._type.shape):
            stored = f"{array.dtype}{describe(array.shape)}"
            unlike.append(f"  '{name}' is {variable._type}, and {stored} in the checkpoint")
        else:
            values[variable.op.name] = array
    if missing or unlike:
        heading = f"{path} does not fit the graph, so nothing was restored:"
        advice = "To restore only some variables, give the Saver a var_list."
        error = NotFoundError if missing else InvalidArgumentError
        raise error("\n".join([heading, *missing, *unlike, advice]))
    return values


def _by_name(var_list: Iterable[Variable] | Mapping[str, Variable]) -> dict[str, Variable]:
    variables = list(var_list.values() if isinstance(var_list, Mapping) else var_list)
    if not variables:
        raise BadValueError("There are no variables to save. Make the Saver after the model.")
    for variable in variables:
        if not isinstance(variable, Variable):
            raise BadTypeError(f"Only a Variable can be saved, not {variable!r:.80}.")
    names = var_list if isinstance(var_list, Mapping) else [v.op.name for v in variables]
    for name in names:
        if not isinstance(name, str) or name == METADATA:
            raise BadValueError(f"{name!r} cannot name a tensor in a safetensors file.")
    return dict(zip(names, variables, strict=True))
