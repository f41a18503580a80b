"""The source keeps its shape. import-linter holds the layers, and these tests the rest."""

from collections import Counter
from pathlib import Path

import grimp
import networkx as nx

ROOT = Path(__file__).parents[2]
PACKAGES = ("dataflow", "placement", "workers")


def test_no_modules_import_each_other_even_inside_functions():
    imports = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)
    graph = nx.DiGraph({x: imports.find_modules_directly_imported_by(x) for x in imports.modules})
    assert graph.has_edge("dataflow.summary.ops", "dataflow.summary.encoding")
    assert [sorted(x) for x in nx.strongly_connected_components(graph) if len(x) > 1] == []


def test_no_folder_holds_over_25_modules():
    counts = Counter(x.parent for top in (*PACKAGES, "tests") for x in (ROOT / top).rglob("*.py"))
    assert ROOT / "dataflow" in counts
    assert {folder: count for folder, count in counts.items() if count > 25} == {}
