"""Runs graphs on the NumPy evaluator, with a Session's `run` and none of its machinery."""

import numpy as np

import dataflow as df
from dataflow.lowering.initial_values import initial_value
from dataflow.lowering.interpreter import Interpreter
from dataflow.lowering.request import Request
from dataflow.lowering.segment import BoundaryPolicy
from dataflow.lowering.segment_cache import SegmentCache


class Oracle:
    def __init__(self, graph=None, rewrite=None, **policy):
        self.graph = graph or df.get_default_graph()
        self.rewrite = rewrite or (lambda computation: computation)
        self.segment_cache = SegmentCache(
            self.graph, BoundaryPolicy(splits=rewrite is not None, **policy)
        )
        self.state = {}

    def read(self, name):
        if name not in self.state:
            self.state[name] = np.array(initial_value(self.graph, name, read=self.read))
        return self.state[name]

    def nodes(self, fetches, feed_dict=None):
        """The nodes of every segment that a run goes through."""
        run = Request(self.graph, fetches, feed_dict).start(self.segment_cache)
        interpreter, found = Interpreter(self.read), list(run.segment.computation.nodes)
        while run.segment.end is not None:
            run.go_to(run.advance(interpreter.execute(run.segment, run.feeds), interpreter))
            found += run.segment.computation.nodes
        return found

    def run(self, fetches, feed_dict=None):
        request = Request(self.graph, fetches, feed_dict)
        interpreter = Interpreter(self.read, lambda segment: self.rewrite(segment.computation))
        results = request.start(self.segment_cache).complete(interpreter)
        self.state.update(interpreter.writes)
        return request.pack(results)
