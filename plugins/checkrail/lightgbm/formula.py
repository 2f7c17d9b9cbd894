"""A loss for one row, in NumPy, as a function that gives the derivatives of many."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.lightgbm import codes
from checkrail.lightgbm.formulas import on_arrays
from checkrail.lightgbm.formulas.program import Program, for_derivatives, for_loss
from checkrail.lightgbm.formulas.tracing import Trace, Traced, trace
from checkrail.lightgbm.inputs.labels import first_bad_label
from checkrail.lightgbm.losses import Array

logger = logging.getLogger(__name__)

# Past this, compiling takes longer than most runs would win back.
MOST_COMPILED_STEPS = 3000
_TWO_CLASSES = np.arange(2.0)


class Formula:
    """A loss for one row, as `function(scores, labels) -> (gradient, hessian)`.

    Users pickle this, so its module and its attributes keep their names.
    """

    by_group = False
    row_wise = True

    def __init__(self, loss: Callable[[Any, Any], Any], hessian: str, labels_first: bool) -> None:
        with Options("the formula") as options:
            if not callable(loss):
                problem = f"{quoted(loss)} is no function."
                options.refuse("loss", loss, problem=problem, remedy="Give loss(score, label).")
            self.exact = options.choice("hessian", hessian, ("safe", "exact")) == "exact"
        self.loss, self.labels_first = loss, labels_first

    def __copy__(self) -> Formula:
        """The tests copy an objective so as to leave its state alone. A formula has no state."""
        return self

    def traced(self, outputs: int, labels: Array = _TWO_CLASSES) -> TracedFormula:
        """Traced anew for each round, as a callback may change a value that the loss reads."""
        return TracedFormula(trace(self._call, outputs, labels), outputs, self.exact)

    def sample(self, outputs: int) -> list[str]:
        """A few of its values. A model records them, to tell two formulas of one name apart."""
        scores = np.outer([0.3, 0.6, -1.7, 4.1], 1 + np.arange(outputs) / 3)
        values = self.traced(outputs).losses(scores, np.array([0, 1, 1, 0]))
        return [f"{value:.5g}" for value in np.broadcast_to(values, 4)]

    def check(self, outputs: int) -> None:
        """Refuse a loss that differs between two calls, or that ignores the score."""
        first = self.traced(outputs).trace.losses
        second = self.traced(outputs).trace.losses
        if first != second:
            raise codes.NOT_A_FORMULA.refusal(
                place="the formula",
                problem="It is another in each call, as if it drew random numbers or counted.",
                remedy="Give its gradient and Hessian to ChunkedObjective.",
            )
        if not any(loss.has_score for loss in first):
            raise codes.NOT_A_FORMULA.refusal(
                place="the formula",
                problem="It does not depend on the score.",
                remedy="Write it as loss(score, label).",
            )

    def __call__(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        outputs = 1 if scores.ndim == 1 else scores.shape[1]
        return self.traced(outputs, labels)(scores, labels)

    def _call(self, score: Traced, label: Traced) -> object:
        if self.labels_first:
            return self.loss(label, score)
        return self.loss(score, label)


@dataclass(frozen=True)
class TracedFormula:
    trace: Trace
    outputs: int
    exact: bool

    @property
    def program(self) -> Program:
        return for_derivatives(self.trace.losses, self.outputs, self.exact)

    def check_labels(self, labels: np.ndarray) -> None:
        """A loss that uses its label as an index was traced only for the classes from 0."""
        if self.trace.class_line is None:
            return
        row = first_bad_label(labels, classes=len(self.trace.losses))
        if row is not None:
            label = labels[row]
            raise codes.NOT_A_FORMULA.refusal(
                place=self.trace.class_line,
                problem=f"Python needs the label's value here, which works for up to 100 "
                f"classes from 0, but there is a label {label:g}.",
                remedy="Write np.where and NumPy's functions, or number the classes from 0.",
                value=label,
            )

    def losses(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        self.check_labels(labels)
        columns, program = scores.reshape(len(labels), -1).T, for_loss(self.trace.losses)
        with np.errstate(all="ignore"):
            return on_arrays.run(program, columns, labels.astype(np.float64))[0]

    def __call__(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        columns = scores.reshape(len(labels), -1).T
        if isinstance(scores, np.ndarray):
            results = np.empty((2 * self.outputs, len(labels)), np.float32)
            for line, values in enumerate(on_arrays.run(self.program, columns, labels)):
                results[line] = values
        else:
            results = _on_device(self.program, columns, labels)
        gradient, hessian = results[: self.outputs].T, results[self.outputs :].T
        return gradient.reshape(scores.shape), hessian.reshape(scores.shape)


# The programs that Triton could not compile, which are not tried again.
failed_programs: set[Program] = set()


def _on_device(program: Program, columns: Array, labels: Array) -> Array:
    torch = sys.modules["torch"]
    should_compile = len(program.steps) <= MOST_COMPILED_STEPS and program not in failed_programs
    if columns.is_cuda and should_compile and find_spec("triton") is not None:
        try:
            from checkrail.lightgbm.formulas import cuda_kernel

            if all(step.op in cuda_kernel.SPELLING for step in program.steps):
                return cuda_kernel.run(program, columns, labels)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as cause:
            failed_programs.add(program)
            finding = codes.FAST_UNAVAILABLE(
                place="Triton",
                problem=f"It could not compile the formula ({cause}), "
                "so torch computes it, more slowly.",
                remedy="Triton needs a C compiler, and the version that torch asks for.",
                value=str(cause),
            )
            logger.warning("%s", finding)
    results = on_arrays.run(program, columns, labels)
    return torch.stack([result.expand(len(labels)).float() for result in results])
