import inspect
import pkgutil
import re
import sys

import numpy as np

import dataflow as df
from dataflow.lowering.request import Request
from placement import pipeline
from tests.placement.made_up import cpus


def test_the_stages_that_it_lists_run_in_that_order(graph):
    names = re.findall(r"^    ([\w.]+) ", pipeline.__doc__, re.MULTILINE)
    listed = {inspect.unwrap(pkgutil.resolve_name(name)).__code__: name for name in names}
    x = df.placeholder(df.float32, [2, 2])
    y, begun = x @ x, {}
    sys.setprofile(lambda frame, *_: begun.setdefault(listed.get(frame.f_code)))
    try:
        computation = Request(graph, y, {x: np.eye(2)}).lower()
        pipeline.make_plan(computation, cpus(2), pipeline.Options())
    finally:
        sys.setprofile(None)
    assert len(names) > 10 and list(filter(None, begun)) == names
