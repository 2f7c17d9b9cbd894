"""Run a row-wise objective in chunks, into buffers that LightGBM takes without a copy."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from checkrail.core.codes import BAD_CALL
from checkrail.core.discovery import require_package
from checkrail.core.findings import quoted
from checkrail.core.integers import checked_product
from checkrail.core.options import Options
from checkrail.lightgbm import codes
from checkrail.lightgbm.derivatives.evaluation import (
    Chunk,
    Evaluation,
    Floats,
    Precision,
    RowFunction,
)
from checkrail.lightgbm.derivatives.fobj import (
    Fobj,
    LabelsFirst,
    loss_takes_labels_first,
    takes_labels_first,
)
from checkrail.lightgbm.derivatives.fused import fused_kernel
from checkrail.lightgbm.derivatives.on_threads import (
    MOST_THREADS,
    reuse_scratch,
    run_on_threads,
)
from checkrail.lightgbm.derivatives.sample_tests import (
    applies_weights,
    needed_precision,
    obstacle_to_chunks,
)
from checkrail.lightgbm.formula import Formula
from checkrail.lightgbm.inputs.cores import THREAD_LIMIT, usable_cores
from checkrail.lightgbm.inputs.labels import blocks, class_totals

if TYPE_CHECKING:
    from lightgbm import Dataset
    from torch import Tensor

logger = logging.getLogger(__name__)

LINKS = ("identity", "logit", "softmax", "log")
WHOLE = 2**31
"""As `chunk_rows`, it keeps all rows together."""

_VALUES_PER_CHUNK = 2**17
_VALUES_PER_FUSED_CHUNK = 2**20
_VALUES_PER_DEVICE_CHUNK = 2**22


class ChunkedObjective:
    """Makes a LightGBM objective of a function, and runs it in chunks where a test allows that.

    Sample weights are applied to what the function returns. The two result arrays are reused by the
    next call. `probabilities` and `by_group` may also be attributes of `function`.

    Args:
        function: `function(scores, labels) -> (gradient, hessian)`. Its scores are shaped
            [rows, classes], or [rows] for one output. They are float32, unless a test shows
            that it needs float64. A function with scikit-learn's arguments, `(y_true, y_pred)`,
            is called in that order.
        chunk_rows: The rows in a chunk. By default, as many as fit a CPU's cache.
        threads: The threads that share the chunks. By default, one for each core, and at most 4
            unless the loss is compiled.
        device: A torch device, on which `function` gets tensors. By default it gets NumPy arrays.
        probabilities: True stands for the link "logit" or "softmax", and False for "identity".
        by_group: Whether chunks hold whole ranking groups, whose sizes `function` then gets as a
            third argument. A Dataset with groups needs it set, either way.
        assume_row_wise: Skip the test, on a sample, that a row's result does not depend on the rest
            of its chunk. This is for functions that are random on purpose.
        link: What turns scores into predictions: "identity", "logit", "softmax" or "log". By
            default, one for classes if a test of the function proves it, and else "identity".
        refit_leaves: Give each leaf the value that minimises the loss, whatever the Hessian. By
            default, for losses whose gradient stops growing, such as L1, Huber and quantile.

    Examples:
        >>> import numpy as np
        >>> def squared_error(scores, labels):
        ...     return scores - labels, np.ones_like(scores)
        >>> params = {"objective": ChunkedObjective(squared_error)}
    """

    # Defaults for the attributes that older pickles lack.
    assume_row_wise = False
    link: str | None = None
    refit_leaves: bool | None = None
    # What the tests on a sample found. `_obstacle` says why the rows cannot be cut into chunks.
    _obstacle: str | None = None
    _is_tested = False
    _has_warned = False
    _precision: Precision | None = None
    # A run sets these on its own copy of the objective.
    needs_hessian = True
    hessian_factor = 1.0
    class_weights: np.ndarray | None = None
    # LightGBM's num_threads, where a run's parameters made this objective.
    _cores: int | None = None

    def __init__(
        self,
        function: RowFunction | Fobj,
        *,
        chunk_rows: int | None = None,
        threads: int | None = None,
        device: str | None = None,
        probabilities: bool | None = None,
        by_group: bool | None = None,
        assume_row_wise: bool = False,
        link: str | None = None,
        refit_leaves: bool | None = None,
    ) -> None:
        if device is None and takes_labels_first(function):
            function = Fobj(LabelsFirst(function))
        with Options("ChunkedObjective") as options:
            options.flag("assume_row_wise", assume_row_wise)
            if not callable(function.fobj if isinstance(function, Fobj) else function):
                options.refuse(
                    "function",
                    function,
                    problem=f"{quoted(function)} is not callable.",
                    remedy="Give function(scores, labels), or call objective(name).",
                )
            if chunk_rows is not None:
                options.integer("chunk_rows", chunk_rows, minimum=1)
            if threads is not None:
                options.integer("threads", threads, minimum=1, maximum=THREAD_LIMIT)
            if link is not None:
                _check_link(link, probabilities, options)
            flags = {
                "probabilities": probabilities,
                "by_group": by_group,
                "refit_leaves": refit_leaves,
            }
            for name, flag in flags.items():
                if flag is not None:
                    options.flag(name, flag)
            if by_group and isinstance(function, Formula):
                problem = "A formula is of one row, and cannot see its group."
                options.refuse("by_group", by_group, problem=problem, remedy="Leave it out.")
            if device is not None:
                _check_device(device, function, options)
        if probabilities is None:
            probabilities = getattr(function, "probabilities", None)
        if by_group is None:
            by_group = getattr(function, "by_group", None)
        self.function = function
        self.chunk_rows = chunk_rows
        self.threads = threads
        self.device = device
        self.probabilities = probabilities
        self.by_group = by_group
        self.assume_row_wise = assume_row_wise
        self.link = link
        self.refit_leaves = refit_leaves
        self._buffers = np.empty((2, 0), np.float32)

    @classmethod
    def from_fobj(
        cls, fobj: Callable[[np.ndarray, Dataset], tuple[ArrayLike, ArrayLike]], **options: Any
    ) -> ChunkedObjective:
        """An objective from a function that was written for `lightgbm.train`, unchanged.

        Sample weights are applied unless it does so itself. A `feval` keeps getting raw scores.

        Args:
            fobj: `fobj(preds, dataset)`. It gets float64 scores, and a view of the Dataset with its
                labels, weights and groups. Results may be flattened class by class.
            **options: Those of `ChunkedObjective`, except `device`.

        Examples:
            >>> import numpy as np
            >>> def squared_error(preds, dataset):
            ...     return preds - dataset.get_label(), np.ones_like(preds)
            >>> params = {"objective": ChunkedObjective.from_fobj(squared_error)}
        """
        return cls(Fobj(fobj), **options)

    @classmethod
    def from_loss(
        cls, loss: Callable[[Tensor, Tensor], Tensor], *, hessian: str = "safe", **options: Any
    ) -> ChunkedObjective:
        """An objective whose derivatives come from a torch loss, by autograd.

        Args:
            loss: `loss(scores, labels)`, with one value for each row. With `by_group`, it gets the
                groups' sizes too. Its own tensors are copied to the device as they are needed.
            hessian: "exact", or "safe" for its absolute value.
            **options: Those of `ChunkedObjective`. `device` is "cpu" by default.

        Examples:
            >>> objective = ChunkedObjective.from_loss(lambda scores, y: (scores - y) ** 4)
        """
        with Options("ChunkedObjective.from_loss") as checks:
            exact = checks.choice("hessian", hessian, ("safe", "exact")) == "exact"
        classes = options.get("probabilities") is not False and options.get("link") != "identity"
        require_package("torch", extra="torch")
        from checkrail.lightgbm.autograd import Differentiated

        function = Differentiated(loss, exact, classes, loss_takes_labels_first(loss))
        return cls(function, **{"device": "cpu", **options})

    @classmethod
    def from_formula(
        cls, loss: Callable[[Any, Any], Any], *, hessian: str = "safe", **options: Any
    ) -> ChunkedObjective:
        """An objective from the loss of one row. Its derivatives are compiled into one pass.

        Args:
            loss: `loss(score, label)`, in NumPy. With several outputs, `score` has one for each.
            hessian: "exact", or "safe" for its absolute value.
            **options: Those of `ChunkedObjective`.

        Examples:
            >>> import numpy as np
            >>> objective = ChunkedObjective.from_formula(lambda s, y: np.log(np.cosh(s - y)))
        """
        return cls(Formula(loss, hessian, loss_takes_labels_first(loss)), **options)

    def __call__(self, scores: np.ndarray, dataset: Dataset) -> tuple[Floats, Floats]:
        if not hasattr(dataset, "get_label"):
            raise BAD_CALL.refusal(
                place="ChunkedObjective",
                problem=f"It needs a Dataset, but got {quoted(type(dataset).__name__)}.",
                remedy="For scikit-learn, use checkrail's estimators.",
                value=type(dataset).__name__,
            )
        return self._derivatives(
            scores, dataset.get_label(), dataset.get_weight(), dataset.get_group(), dataset
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_buffers": np.empty((2, 0), np.float32)}

    def stated_link(self, outputs: int) -> str | None:
        """The link that `link` or `probabilities` gives, or None if neither was set."""
        if self.link is not None or self.probabilities is None:
            return self.link
        if not self.probabilities:
            return "identity"
        return "softmax" if outputs > 1 else "logit"

    def classes(self, outputs: int) -> int | None:
        """How many classes `outputs` scores stand for, if they are known to be logits."""
        if self.stated_link(outputs) in ("logit", "softmax"):
            return max(outputs, 2)
        return None

    def is_row_wise(
        self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None
    ) -> bool:
        """Whether any selection of rows gives those rows' results."""
        empty = np.empty(0, np.float32)
        evaluation = Evaluation(self.function, scores, labels, weights, None, empty, empty)
        return not self.by_group and self._obstacle_to_chunks(evaluation, None) is None

    def derivatives(
        self,
        scores: ArrayLike,
        labels: ArrayLike,
        weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> tuple[Floats, Floats]:
        """The gradient and the Hessian, from arrays in place of a Dataset.

        Args:
            scores: Raw scores, shaped [rows, classes], or [rows] for one output.
            labels: One for each row.
            weights: Sample weights.
            groups: The sizes of the ranking groups.
        """
        return self._derivatives(scores, labels, weights, groups, None)

    def _derivatives(
        self,
        scores: ArrayLike,
        labels: ArrayLike,
        weights: ArrayLike | None,
        groups: ArrayLike | None,
        dataset: Dataset | None,
    ) -> tuple[Floats, Floats]:
        scores, labels = np.asarray(scores), np.asarray(labels)
        if weights is not None:
            weights = np.asarray(weights)
        if groups is not None:
            groups = np.asarray(groups)
        if scores.ndim not in (1, 2) or len(scores) != len(labels) or scores.size == 0:
            raise codes.OBJECTIVE_SHAPE.refusal(
                place="scores",
                problem=f"They are shaped {scores.shape}, "
                f"and not [{len(labels)}] or [{len(labels)}, classes].",
                remedy="Give one row of scores for each label; "
                "transpose them if classes come first.",
                value=scores.shape,
            )
        evaluation = self._evaluation(scores, labels, weights, groups, dataset)
        self._run(evaluation, groups)

        gradient, hessian = evaluation.gradient, evaluation.hessian
        if self.class_weights is not None:
            factors = self.class_weights.astype(np.float32)[labels.astype(np.intp)]
            np.multiply(gradient.T, factors, out=gradient.T)
            np.multiply(hessian.T, factors, out=hessian.T)
        if self.hessian_factor != 1:
            hessian *= np.float32(self.hessian_factor)
        if self.needs_hessian and not evaluation.has_positive_hessian:
            raise codes.HESSIAN_ZERO.refusal(
                place=f"rows 0 to {len(scores) - 1}",
                problem="All have a Hessian of zero or less, on which LightGBM cannot split.",
                remedy="Return a positive Hessian, such as 1, or give refit_leaves=True.",
            )
        return gradient, hessian

    def _evaluation(
        self,
        scores: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray | None,
        groups: np.ndarray | None,
        dataset: Dataset | None,
    ) -> Evaluation:
        """Fit the function to this call's data, and give it buffers for its results."""
        outputs = scores.size // len(scores)
        size = checked_product(len(scores), outputs, bits=32, what="rows x classes")
        if self._buffers.shape[1] < size:
            self._buffers = np.empty((2, size), np.float32)
        gradient = self._buffers[0, :size].reshape(scores.shape, order="F")
        hessian = self._buffers[1, :size].reshape(scores.shape, order="F")

        function, classes = self.function, self.classes(outputs)
        if classes is not None:
            function = with_class_weights(
                function, classes, lambda: class_totals(labels, weights, classes)
            )
        if isinstance(function, Formula):
            function = function.traced(outputs, labels)
            for rows in blocks(len(labels)):
                function.check_labels(labels[rows])
        evaluation = Evaluation(
            function, scores, labels, weights, classes, gradient, hessian, dataset
        )

        if isinstance(function, Fobj):
            if weights is not None and function.weighs is None:
                weighs = applies_weights(function, weights, evaluation, groups)
                function = Fobj(function.fobj, weighs)
            # Keep the test's result for the next call.
            self.function = evaluation.function = function
        elif isinstance(self.function, Formula):
            evaluation.precision = np.float64
        elif self.device is None and not (self.by_group or getattr(function, "is_known", False)):
            if self._precision is None:
                self._precision = needed_precision(evaluation)
            evaluation.precision = self._precision
        return evaluation

    def _run(self, evaluation: Evaluation, groups: np.ndarray | None) -> None:
        kernel = None
        if not (self.device or self.by_group):
            kernel = fused_kernel(evaluation)
        threads = self._thread_count(is_compiled=kernel is not None)
        chunk_rows = self.chunk_rows
        if chunk_rows is None:
            chunk_rows = self._default_chunk_rows(evaluation, threads, kernel is not None)

        rows = len(evaluation.scores)
        chunks_of = partial(self._chunks, rows, groups)
        if isinstance(self.function, Fobj) and self.by_group is None and groups is not None:
            # It may read the groups, as it can in `lightgbm.train`, so it gets them all.
            chunks: list[Chunk] = [(slice(0, rows), groups)]
        else:
            chunks = chunks_of(chunk_rows)
        if len(chunks) > 1 and not self._may_cut(evaluation, groups):
            chunk_rows, chunks = rows, chunks_of(rows)
        if len(chunks) > 1:
            reuse_scratch()

        if self.device is None:
            run_on_threads(kernel or evaluation.on_cpu, chunks, threads)
        else:
            from checkrail.lightgbm.derivatives.on_device import run_on_device

            rows_that_fit = run_on_device(evaluation, self.device, chunk_rows, chunks_of, threads)
            if self._obstacle is None:
                self.chunk_rows = rows_that_fit

    def _thread_count(self, is_compiled: bool) -> int:
        if self.threads is not None:
            return self.threads
        cores = self._cores or usable_cores()
        return cores if is_compiled else min(cores, MOST_THREADS)

    def _default_chunk_rows(self, evaluation: Evaluation, threads: int, is_compiled: bool) -> int:
        if is_compiled:
            values = _VALUES_PER_FUSED_CHUNK
        elif self.device not in (None, "cpu"):
            values = _VALUES_PER_DEVICE_CHUNK
        else:
            values = _VALUES_PER_CHUNK
            if threads == 2:
                # Longer chunks let two threads hand over the interpreter lock half as often.
                values *= 2
            if isinstance(self.function, (Fobj, Formula)):
                # Such a function works in doubles, and was not written to keep few temporaries.
                values //= 2
        outputs = evaluation.scores.size // len(evaluation.scores)
        return max(1, values // max(outputs, 4))

    def _may_cut(self, evaluation: Evaluation, groups: np.ndarray | None) -> bool:
        """Whether the function takes chunks. If not, a user who asked for them is refused."""
        obstacle = self._obstacle_to_chunks(evaluation, groups)
        if obstacle is None:
            return True
        problem = f"The objective cannot be cut into chunks, as {obstacle}."
        if self.chunk_rows is not None:
            raise codes.NOT_ROW_WISE.refusal(
                place="chunk_rows",
                problem=problem,
                remedy="Leave it out. If it is random on purpose, set assume_row_wise.",
                value=self.chunk_rows,
            )
        if not self._has_warned:
            self._has_warned = True
            remedy = "It gets all rows at once. To save memory, let it use only the rows it gets."
            finding = codes.NO_CHUNKS(place="ChunkedObjective", problem=problem, remedy=remedy)
            logger.warning("%s", finding)
        return False

    def _obstacle_to_chunks(self, evaluation: Evaluation, groups: ArrayLike | None) -> str | None:
        if self.assume_row_wise or self._is_tested or getattr(self.function, "row_wise", False):
            return self._obstacle

        def run(sample: Evaluation, chunks: Sequence[Chunk]) -> None:
            if self.device is None:
                return run_on_threads(sample.on_cpu, chunks, threads=1)
            from checkrail.lightgbm.derivatives.on_device import run_on_device

            run_on_device(sample, self.device, 1, lambda size: chunks, threads=1)

        sizes = np.asarray(groups, np.int64) if self.by_group else None
        self._obstacle = obstacle_to_chunks(evaluation, sizes, run)
        self._is_tested = True
        return self._obstacle

    def _chunks(self, rows: int, groups: ArrayLike | None, size: int) -> list[Chunk]:
        if self.by_group is None and groups is not None:
            raise codes.GROUPS.refusal(
                place="ChunkedObjective",
                problem="Its chunks would cut through the ranking groups of this Dataset.",
                remedy="Pass by_group=True for whole groups, "
                "or by_group=False if rows stand alone.",
            )
        if not self.by_group:
            return [(block, None) for block in blocks(rows, size)]
        if groups is None:
            raise codes.GROUPS.refusal(
                place="ChunkedObjective",
                problem="It has by_group set, but the Dataset has no groups.",
                remedy="Give the Dataset `group`.",
            )
        sizes = np.asarray(groups, np.int64)
        starts = np.concatenate([[0], np.cumsum(sizes)])
        # Each chunk begins with the first group that starts at or after a multiple of `size`.
        first_groups = np.searchsorted(starts, range(0, rows, size))
        cuts = np.unique([*first_groups, len(sizes)]).tolist()
        return [(slice(starts[a], starts[b]), sizes[a:b]) for a, b in pairwise(cuts)]


def with_class_weights(
    function: Any, classes: int, totals: Callable[[], NDArray[np.float64]]
) -> Any:
    """`function`, with class weights for the data at hand. Nothing is kept for the next call."""
    if getattr(function, "balanced", False):
        function = function.for_classes(totals())
    if hasattr(function, "check_classes"):
        function.check_classes(classes)
    return function


def _check_link(link: str, probabilities: bool | None, options: Options) -> None:
    options.choice("link", link, LINKS)
    gives_probabilities = link in ("logit", "softmax")
    if probabilities is not None and probabilities != gives_probabilities:
        options.refuse(
            "probabilities",
            probabilities,
            problem=f"{quoted(probabilities)} contradicts the link {quoted(link)}.",
            remedy="Remove it.",
        )


def _check_device(device: str, function: RowFunction | Fobj, options: Options) -> None:
    if isinstance(function, Fobj):
        options.refuse(
            "device",
            device,
            problem=f"{quoted(device)} cannot run a function of a Dataset.",
            remedy="Leave it out, or write the function for tensors, without from_fobj.",
        )
        return
    with options.including():
        require_package("torch", extra="torch")
        from checkrail.lightgbm.derivatives.on_device import check_device

        check_device(device, options)
