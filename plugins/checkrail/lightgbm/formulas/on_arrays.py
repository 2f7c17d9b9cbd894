"""Run a program a step at a time, on NumPy arrays or torch tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping

import numpy as np

from checkrail.lightgbm.formulas.graph import OPERATIONS, Node
from checkrail.lightgbm.formulas.program import Program
from checkrail.lightgbm.losses import Array


def run(program: Program, scores: Array, labels: Array) -> list[Array]:
    """`scores` is [output, row]. A result that is a constant has no rows."""
    is_numpy = isinstance(scores, np.ndarray)
    operations = OPERATIONS if is_numpy else _torch_operations()
    last_use = {arg: step for step in program.steps for arg in step.args}
    results = set(program.results)
    values: dict[Node, Array] = {}
    for step in program.steps:
        if step.op == "const":
            values[step] = step.value if is_numpy else scores.new_full((), step.value)
        elif step.op == "score":
            values[step] = scores[int(step.value)]
        elif step.op == "label":
            values[step] = labels
        else:
            values[step] = operations[step.op](*(values[arg] for arg in step.args))
        # Free each array after its last use.
        for arg in set(step.args) - results:
            if last_use[arg] is step:
                del values[arg]
    return [values[result] for result in program.results]


def _torch_operations() -> Mapping[str, Callable[..., Array]]:
    torch = sys.modules["torch"]
    return {op: getattr(torch, "maximum" if op == "peak" else op) for op in OPERATIONS}
