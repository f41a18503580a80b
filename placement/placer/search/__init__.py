"""The one search behind `Session` and `dataflow place`. It knows costs, and nothing of tensors.

starts (HEFT, one device, stages) -> [ coarsen -> anneal -> refine -> anneal ]* -> the best seen
"""
