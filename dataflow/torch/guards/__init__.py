"""What a traced function reads of Python's objects, and what it does to them.

    events -> observer -> ledger -> check     before each call: does the trace still hold?
              (access, calls)    -> effects   after each run: appends, stores, prints

The trace is followed instruction by instruction, so the guards are on just what was read. An effect
that cannot be repeated is refused before it happens.
"""

from dataflow.torch.guards.refusals import Retrace
from dataflow.torch.guards.state import PythonState
from dataflow.torch.guards.watch import Record, Watch

__all__ = ["PythonState", "Record", "Retrace", "Watch"]
