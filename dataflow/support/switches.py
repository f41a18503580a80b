"""Off switches for optimisations, to bisect a wrong result, and the debug switch.

DATAFLOW_DISABLE=fusion,simplify python train.py
DATAFLOW_DEBUG=plan,source python train.py

A word that names nothing is an error: a bisection would otherwise clear the wrong suspect.
"""

import difflib
import functools
import os

from dataflow.errors import BadValueError

# `tests/dataflow/support/test_switches.py` holds these to the code and to the manual.
OPTIMISATIONS = (
    "attention",
    "attention_views",
    "background_start",
    "batch_major",
    "batched_updates",
    "bfloat16_pairs",
    "buckets",
    "buffer_reuse",
    "bulk_guards",
    "calibration",
    "coalescing",
    "coarsening",
    "control_tree",
    "direct_launches",
    "divided_sums",
    "early_sizes",
    "factoring",
    "feeds_ahead",
    "fetch_ahead",
    "fills",
    "filter_slices",
    "fold_padding",
    "fold_scales",
    "fourier_products",
    "fused_ops",
    "fusion",
    "fusion_budget",
    "gpu_vectors",
    "generic_sizes",
    "grouping",
    "held_values",
    "horizontal_fusion",
    "huge_pages",
    "in_place",
    "join_pads",
    "kept_weights",
    "kernel_cache",
    "kernel_timings",
    "layout_estimates",
    "layouts",
    "like_devices",
    "logit_blocks",
    "lookahead",
    "loop_stacks",
    "loop_sums",
    "matrix_instructions",
    "merged_moments",
    "overlap",
    "overlapped_copies",
    "own_math",
    "persistent_loops",
    "pinned_slots",
    "pinned_threads",
    "plan_cache",
    "pointwise_products",
    "pooled_convolutions",
    "product_pieces",
    "product_views",
    "ray",
    "recompute",
    "redo",
    "reduced_checks",
    "reduce_by_host",
    "reduce_ring",
    "reduce_scatter",
    "reduce_tree",
    "refinement",
    "regathering",
    "relays",
    "repeated_layers",
    "resident_caches",
    "row_fusion",
    "search",
    "self_test",
    "share_temporaries",
    "shared_variables",
    "sibling_fusion",
    "simplify",
    "skip_zeros",
    "slot_reuse",
    "snapshots",
    "spin",
    "split_sums",
    "stacked_gradients",
    "strips",
    "subgroups",
    "symbolic_sizes",
    "tiled_transposes",
    "trace_memos",
    "tuning",
    "unread_rows",
    "unroll",
    "varying_inputs",
    "vector_products",
    "winograd",
    "worker_control",
    "zero_copy",
)
TOPICS = ("all", "plan", "sizes", "source")


def enabled(optimisation: str) -> bool:
    return optimisation not in _listed("DATAFLOW_DISABLE", OPTIMISATIONS)


def debugging(topic: str) -> bool:
    return not _listed("DATAFLOW_DEBUG", TOPICS).isdisjoint((topic, "all"))


def _listed(variable: str, known: tuple[str, ...]) -> frozenset[str]:
    text = os.environ.get(variable)
    return _words(variable, text, known) if text else frozenset()


@functools.lru_cache(maxsize=16)
def _words(variable: str, text: str, known: tuple[str, ...]) -> frozenset[str]:
    words = text.replace(",", " ").split()
    for word in words:
        if word not in known:
            near = difflib.get_close_matches(word.lower(), known, 1)
            advice = f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(known)}."
            raise BadValueError(f"{variable} has no switch {word!r}. {advice}")
    return frozenset(words)
