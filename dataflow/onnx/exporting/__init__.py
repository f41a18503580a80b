"""Writes a built graph, whose sizes may still be unknown, as an ONNX model.

writer      ONNX nodes and values, with what nothing needs left out
walk        the graph's ops in order, with branches and loops
table       the rule for each primitive, which these fill in:
            arithmetic, movement, indexing, images, signal, lists
model       the inputs, outputs and file
"""
