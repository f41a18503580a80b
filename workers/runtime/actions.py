"""Actions of a bound program that are more than one call of the backend or the mailbox."""

from __future__ import annotations

import numpy as np

from dataflow.errors import DataflowError
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.primitives.base import Primitive
from placement.schedule.program import HostCall
from workers.backends.base import Backend, Memory


def call_on_host(
    step: HostCall,
    primitive: Primitive,
    operands: list[np.ndarray],
    backend: Backend,
    outputs: list[Memory],
) -> None:
    """`primitive` is the step's, with the run's sizes."""
    try:
        if not outputs:
            primitive.evaluate(*operands)
            return
        result = evaluate_primitive(primitive, step.outputs[0].type, operands)
    except DataflowError as error:
        raise type(error)(f"{step.described}: {error}") from None
    except Exception as error:
        error.add_note(f"In {step.described}")
        raise
    backend.write(outputs[0], np.require(result, requirements="C"))
