"""Other spellings in `df.train`."""

from dataflow.train import schedules

piecewise_constant_decay = schedules.piecewise_constant
