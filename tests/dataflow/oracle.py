"""Runs graphs on the NumPy evaluator, with a Session's `run` and none of its machinery."""

import dataflow as df
from dataflow.initial import initial_value
from dataflow.reference import evaluate
from dataflow.request import Request


class Oracle:
    def __init__(self, graph=None, rewrite=lambda computation: computation):
        self.graph = graph or df.get_default_graph()
        self.rewrite = rewrite
        self.state = {}

    def read(self, name):
        if name not in self.state:
            self.state[name] = initial_value(self.graph, name, read=self.read)
        return self.state[name]

    def run(self, fetches, feed_dict=None):
        request = Request(self.graph, fetches, feed_dict)
        outcome = evaluate(self.rewrite(request.lower()), request.feeds, self.read)
        self.state.update(outcome.writes)
        return request.pack(outcome.fetches)
