"""PyTorch's own operator database, in float32, through `df.torch.function` on OpenCL.

python -m benchmarks.torch_ops [--driver D] [--only REGEX] [--keep FILE]

A full run rewrites the table in docs/pytorch-operators.md.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import dataflow as df
from dataflow.primitives.boundary import Check
from dataflow.torch.capture.decisions import OfBatch

PAGE = Path(__file__).parent.parent / "docs" / "pytorch-operators.md"
HEADING = "## Results\n"
# PyTorch itself runs a jiterator only on CUDA.
ENTRIES = {
    op.full_name: op
    for op in database.op_db
    if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith("jiterator")
}
# The random entries seed PyTorch inside the call, which a function may not do.
database.wrapper_set_seed = lambda op, *arguments, **keywords: op(*arguments, **keywords)
SAMPLES_A_CALL = 40
TOLERANCE = 1e-4

# No two libraries give these the same values, so only their results' types and shapes are compared.
_RANDOM = """
    bernoulli cauchy exponential geometric log_normal multinomial normal normal.in_place
    normal.number_mean pca_lowrank rand_like randint randint_like randn randn_like svd_lowrank
    uniform nn.functional.alpha_dropout nn.functional.dropout nn.functional.dropout2d
    nn.functional.dropout3d nn.functional.feature_alpha_dropout.with_train nn.functional.rrelu
    nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d
    nn.functional.multi_head_attention_forward nn.functional.scaled_dot_product_attention
"""
_UNINITIALISED = """
    empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_
"""
_SIGN_AMBIGUOUS = "linalg.eig linalg.eigh linalg.svd svd"
UNCOUNTED = {*_RANDOM.split(), *_UNINITIALISED.split(), *_SIGN_AMBIGUOUS.split()}
PASSED, ON_HOST, NOT_COUNTED, REFUSED = SOUND = "passed", "on the host", "not counted", "refused"


@dataclass(frozen=True)
class Outcome:
    verdict: str  # one that is sound, or else wrong or crashed
    samples: int = 0
    detail: str = ""


class Sample:
    """One call of an operator. Its tensors are arguments, and all else is part of the program."""

    def __init__(self, entry: Any, sample: Any) -> None:
        self._op = entry.op
        self._leaves, self._nesting = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [x for x in self._leaves if torch.is_tensor(x)]
        self.summary = sample.summary

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self._leaves]
        first, others, keywords = tree_unflatten(leaves, self._nesting)
        return tree_leaves(self._op(first, *others, **keywords))

    def copies(self) -> list[torch.Tensor]:
        """Some operators write to an argument. A copy keeps its strides and its whole memory."""
        return [_copy(x) for x in self.tensors]


def _copy(x: torch.Tensor) -> torch.Tensor:
    if x.layout is not torch.strided or x.is_conj():
        return x.clone()
    storage = x.untyped_storage().clone()
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def samples_of(name: str) -> list[Sample]:
    entry = ENTRIES[name]
    torch.manual_seed(0)
    return [Sample(entry, x) for x in entry.sample_inputs_func(entry, "cpu", torch.float32, False)]


def judged(name: str, driver: str | None = None) -> Outcome:
    """An entry passes only if all its samples do."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples, hosted = samples_of(name), set()
        try:
            for start in range(0, len(samples), SAMPLES_A_CALL):
                group = samples[start : start + SAMPLES_A_CALL]
                results, on_host = _results(group, driver)
                hosted |= on_host
                for sample, found in zip(group, results, strict=True):
                    if difference := _compared(found, sample(sample.copies()), name in UNCOUNTED):
                        return Outcome("wrong", len(samples), f"{difference} {sample.summary()}")
        except df.errors.UnimplementedError as error:
            return Outcome(REFUSED, len(samples), _reason(str(error)))
        except Exception as error:
            return Outcome("crashed", len(samples), f"{type(error).__name__}: {error}")
    if name in UNCOUNTED:
        return Outcome(NOT_COUNTED, len(samples))
    return Outcome(ON_HOST if hosted else PASSED, len(samples), ", ".join(sorted(hosted)))


def _compared(found: Sequence[Any], wanted: Sequence[Any], only_types: bool) -> str:
    """How they differ, if they do. Integers must be equal."""
    if len(found) != len(wanted):
        return f"{len(found)} results for {len(wanted)}."
    for ours, theirs in zip(found, wanted, strict=True):
        is_exact = not isinstance(theirs, float) and not (
            torch.is_tensor(theirs) and (theirs.is_floating_point() or theirs.is_complex())
        )
        tolerance = 0 if is_exact else TOLERANCE
        if only_types and torch.is_tensor(ours) and torch.is_tensor(theirs):
            ours, theirs = torch.zeros_like(ours), torch.zeros_like(theirs)
        try:
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return " ".join(str(error).split())
    return ""


def _results(samples: Sequence[Sample], driver: str | None) -> tuple[list[list[Any]], set[str]]:
    """From one trace and one plan, with what the host computed in a device's place."""

    @df.torch.function(devices=[df.LogicalDevice("CPU", driver=driver)])
    def together(tensors: list[list[torch.Tensor]]) -> list[list[Any]]:
        return [sample(given) for sample, given in zip(samples, tensors, strict=True)]

    # Where Python branches on the batch, PyTorch works out the condition.
    decisions = mock.patch.object(OfBatch, "of", autospec=True, side_effect=OfBatch.of)
    with together.session as session, decisions as decided:
        if session.devices[0].driver == "numpy" and driver != "numpy":
            raise df.errors.UnavailableError("No OpenCL driver for the CPU works.")
        results = together([sample.copies() for sample in samples])
        return results, _on_the_host(session) | ({"a branch"} if decided.called else set())


def _on_the_host(session: Any) -> set[str]:
    """A worker may check indices, and the driver may join complex numbers. Neither is counted."""
    runs = session._dispatcher.segment_cache._flattened.values()
    nodes = (node for run in runs for part in run.segments() for node in part.computation.nodes)
    hosted = {x.primitive for x in nodes if x.primitive.host_only}
    hosted |= {op._primitive for op in session.graph.get_operations() if op._primitive.in_driver}
    return {x.kind for x in hosted if not isinstance(x, Check)}


def _reason(message: str) -> str:
    """A refusal's first cause, without its line or its advice."""
    first, *listed = message.splitlines()
    cause = listed[0].strip() if listed and first.endswith(":") else first
    return re.sub(r"^\S+:\d+: | \(\S+:\d+.*", "", cause).partition(". ")[0].rstrip(".")


def table(outcomes: dict[str, Outcome], driver: str) -> str:
    def named(verdict: str) -> list[str]:
        return sorted(name for name, x in outcomes.items() if x.verdict == verdict)

    def listed(names: Sequence[str]) -> str:
        return ", ".join(f"`{name}`" for name in names)

    by_reason = defaultdict(list)
    for name in named(REFUSED):
        by_reason[outcomes[name].detail].append(name)
    lines = [
        f"With PyTorch {torch.__version__.partition('+')[0]} and the `{driver}` driver, of "
        f"{len(outcomes)} entries:",
        "",
        "| Verdict | Entries | Samples | Names |",
        "|---|--:|--:|---|",
    ]
    for verdict in SOUND:
        names = named(verdict)
        samples = sum(outcomes[name].samples for name in names)
        shown = "Below" if verdict == REFUSED else listed(names)
        lines.append(f"| {verdict.capitalize()} | {len(names)} | {samples:,} | {shown} |")
    lines += ["", "| Refused | Because |", "|---|---|"]
    lines += [f"| {listed(names)} | {reason} |" for reason, names in by_reason.items()]
    return "\n".join(lines) + "\n"


def kept_in(path: Path | None) -> dict[str, Outcome]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {name: Outcome(*fields) for name, *fields in map(json.loads, lines)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver", help="as df.list_devices() names it; by default, the best")
    parser.add_argument("--only", help="run the entries whose names match, and write no table")
    parser.add_argument(
        "--keep", type=Path, help="add outcomes to this file, and skip its sound ones"
    )
    options = parser.parse_args()
    # Thousands of short runs are quicker on threads.
    os.environ["DATAFLOW_DISABLE"] = f"{os.environ.get('DATAFLOW_DISABLE', '')},ray".lstrip(",")
    torch.set_num_threads(1)
    kept, outcomes = kept_in(options.keep), {}
    for name in filter(re.compile(options.only or "").search, ENTRIES):
        outcome = kept.get(name)
        if not outcome or outcome.verdict not in SOUND:
            outcome = judged(name, options.driver)
            if options.keep:
                with options.keep.open("a") as file:
                    print(json.dumps([name, *astuple(outcome)]), file=file)
        if outcome.verdict not in SOUND:
            print(f"{name}: {outcome.verdict}: {outcome.detail:.400}", flush=True)
        outcomes[name] = outcome
    counts = Counter(x.verdict for x in outcomes.values())
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    is_sound = set(counts) <= set(SOUND)
    if is_sound and not options.only and options.driver != "numpy":
        driver = options.driver or next(x.driver for x in df.list_devices() if x.kind == "CPU")
        prose = PAGE.read_text().partition(HEADING)[0]
        PAGE.write_text(f"{prose}{HEADING}\n{table(outcomes, driver)}")
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
