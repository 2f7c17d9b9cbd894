"""Learn what kind of loss an objective has, by calling it on the training labels."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from lightgbm import Dataset
from scipy.optimize import brentq

from checkrail.core.codes import BAD_OPTION, LABEL_CLASS
from checkrail.core.errors import CheckrailError
from checkrail.lightgbm import codes
from checkrail.lightgbm.chunked import ChunkedObjective
from checkrail.lightgbm.derivatives.captured import scratch_copy
from checkrail.lightgbm.derivatives.fobj import Fobj, Rows
from checkrail.lightgbm.losses import LEAST_HESSIAN
from checkrail.lightgbm.models.links import Doubles

_DOUBLINGS = 100


class Probe:
    """Tests of an objective. They call a copy of it, on made-up scores and the labels of `data`.

    A `require_` method refuses the run if its test fails. Where the function cannot be computed
    at a test's scores, that test proves nothing.
    """

    def __init__(self, objective: ChunkedObjective, data: Dataset | Rows, outputs: int) -> None:
        self.objective = copy.copy(objective)
        self.objective.function = scratch_copy(objective.function)
        self.objective.needs_hessian = False
        self._data, self._outputs = data, outputs
        self._labels = np.asarray(data.get_label(), np.float64)
        self._shape = (len(self._labels), outputs) if outputs > 1 else self._labels.shape
        self._has_groups = data.get_group() is not None
        # What `best_constant` last returned.
        self.found_constant: Doubles | None = None

    def require_a_start(self) -> None:
        """It must work at a score of 0 or, as log(score) may, at least at the mean label."""
        try:
            self.gradient(0)
        except CheckrailError as refusal:
            if refusal.findings[0].code != codes.OBJECTIVE_NOT_FINITE.name:
                raise
            with suppress(CheckrailError):
                self.gradient(self.mean_label)
                return
            raise

    def gradient(self, scores: Doubles | float) -> np.ndarray:
        return self._derivatives(scores)[0].copy()

    def _derivatives(self, scores: Doubles | float) -> tuple[np.ndarray, np.ndarray]:
        full = np.array(np.broadcast_to(scores, self._shape), np.float64, order="F")
        # A function with a memory, such as a momentum, has to start afresh each time.
        function = self.objective.function
        self.objective.function = scratch_copy(function)
        try:
            return self.objective(full, self._data)
        finally:
            if isinstance(function, Fobj):
                function.weighs = getattr(self.objective.function, "weighs", None)
            self.objective.function = function

    def link(self) -> str | None:
        """None if neither of the links for classes is proved."""
        if not self._has_classes:
            return None
        with suppress(CheckrailError):
            if self._outputs > 1 and self._ignores_shifts():
                return "softmax"
            if self._outputs == 1 and self._pushes_towards_labels():
                return "logit"
        return None

    def _ignores_shifts(self, laid_out: Callable[[Doubles], Doubles] = np.asarray) -> bool:
        """Whether the gradient stays the same when all of a row's scores shift, as in a softmax."""
        rng = np.random.default_rng(0)
        scores = rng.normal(size=self._shape)
        shifts = rng.uniform(1, 2, (len(self._labels), 1))
        before, after = self.gradient(laid_out(scores)), self.gradient(laid_out(scores + shifts))
        largest = np.abs(before).max()
        return bool(largest > 0 and np.allclose(before, after, rtol=1e-2, atol=1e-3 * largest))

    def _pushes_towards_labels(self) -> bool:
        """Whether the gradient pushes towards the label at any score, though less and less.

        Log loss and focal loss do. Squared error pushes back past the label, and a hinge stops.
        """
        gradients = [self.gradient(score) for score in (-4, -2, 0, 2, 4)]
        pushes = []
        for label in np.unique(self._labels):
            side = 1 if label else -1
            rows = self._labels == label
            push = np.array([-side * gradient[rows].sum(dtype=float) for gradient in gradients])
            far_wrong, wrong, undecided, _, right = push[::side]
            # Exponential and probit losses push without bound, and their scores are no logits.
            if push.min() <= 0 or right > undecided / 4 or far_wrong > 1.5 * wrong:
                return False
            pushes.append(push)
        # For a logit, the log of the two pushes' ratio is the score. For sigmoid(2 * score) it
        # is a straight line too, but with another slope than 1.
        slopes = np.diff(np.log(pushes[0] / pushes[-1])) / 2
        is_scaled = len(pushes) == 2 and np.ptp(slopes) < 0.01 and abs(slopes[0] - 1) > 0.01
        return not is_scaled

    def is_least_at_log_of_label(self) -> bool:
        rows = self._labels > 0
        if self._outputs > 1 or self._has_groups or self._labels.min() < 0:
            return False
        logs = np.log(np.where(rows, self._labels, 1))
        with suppress(CheckrailError):
            at, beside = (np.abs(self.gradient(logs + step)[rows]).sum() for step in (0, 1))
            return bool(at < 1e-3 * beside)
        return False

    def require_logarithms(self) -> None:
        """Under the link "log", a loss cannot be least where the score equals the label."""
        if self._has_groups:
            return
        # Some losses have no value at a score of zero, so rows with that label are left out.
        rows = self._labels != 0
        centre = np.where(rows, self._labels, 1)
        step = 0.01 * np.abs(centre)
        try:
            below, above = self.gradient(centre - step)[rows], self.gradient(centre + step)[rows]
        except CheckrailError:
            return
        if (below <= 0).all() and (above >= 0).all() and (below < above).any():
            raise BAD_OPTION.refusal(
                place="link",
                problem="It is 'log', but the loss is least where the score equals the label, "
                "so the model would predict exp(label).",
                remedy="Give link='identity', or compare np.exp(score) with the label in the loss.",
                value="log",
            )

    def require_shaped_scores(self) -> None:
        """LightGBM 3 gave the scores flat, class by class. Reshaping today's mixes the rows up."""
        if self._outputs == 1 or not self._has_classes or len(self._labels) <= self._outputs:
            return
        try:
            expects_flat = self._ignores_shifts(lambda scores: scores.T.reshape(self._shape))
        except CheckrailError:
            return
        if expects_flat:
            raise codes.OBJECTIVE_ORDER.refusal(
                place="the objective",
                problem="It reshapes the scores as if they were flat, as LightGBM 3's were.",
                remedy="They are shaped [rows, classes] already: take out the reshape.",
            )

    def require_minimum(self) -> None:
        """A logistic loss for labels 0 and 1 falls for ever on a label of -1 or 2."""
        values = np.unique(self._labels[: 2**16])
        if self._outputs > 1 or self._has_classes or self._has_groups or len(values) != 2:
            return
        far = 30 + 2 * np.abs(values).max()
        try:
            low, high = self.gradient(-far), self.gradient(far)
        except CheckrailError:
            return
        # Far out on both sides, such a row's gradient has the same sign and a similar size.
        is_endless = (low * high > 0.1 * np.maximum(low**2, high**2)) & (low != high)
        if is_endless.any():
            label = self._labels[np.argmax(is_endless)]
            raise LABEL_CLASS.refusal(
                place=f"row {np.argmax(is_endless)}",
                problem=f"The objective has no minimum for its label {label:g}.",
                remedy="Number two classes 0 and 1.",
                value=label,
            )

    def has_exact_diagonal(self) -> bool:
        """Whether the Hessian is the gradient's own slope, with no factor of the user's."""
        step = np.eye(self._outputs)[0] * 0.01
        slope = (self.gradient(step) - self.gradient(-step))[:, 0].sum(dtype=float) / 0.02
        hessian = self.objective(np.zeros(self._shape, order="F"), self._data)[1]
        return bool(np.isclose(hessian[:, 0].sum(dtype=float), slope, rtol=0.002))

    def require_descent(self) -> None:
        """Near its label, a loss's gradient rises with the score. Otherwise training climbs it."""
        if self._has_groups:
            return
        centre = self._labels if self._outputs == 1 else 0
        step = np.random.default_rng(0).choice([-0.1, 0.1], self._shape) * (self._spread or 1)
        try:
            rises = (self.gradient(centre + step) - self.gradient(centre - step)) * step
        except CheckrailError:
            return
        if rises.sum() < -0.9 * np.abs(rises).sum():
            raise codes.OBJECTIVE_CLIMBS.refusal(
                place="the objective",
                problem="Its gradient falls as the score rises, so the loss would grow each round.",
                remedy="Take the scores first and the labels second, or call them y_true and "
                "y_pred. Return the gradient itself, and not its negative.",
            )

    def lacks_curvature(self) -> bool:
        """Whether the gradient stops growing far from the label, as that of L1 and Huber does."""
        if self._outputs > 1:
            classes, labels = np.arange(self._outputs, dtype=np.float64), self._labels[:, None]
        else:
            classes, labels = np.quantile(self._labels, [0, 1]), self._labels
        # Such labels belong to a classifier, whose gradient is bounded anyway.
        if self._has_groups or np.isin(self._labels, classes).all():
            return False
        far = np.random.default_rng(0).choice([-100, 100], self._shape) * self._spread
        with suppress(CheckrailError):
            near, further = (self.gradient(labels + times * far) for times in (1, 10))
            # A gradient of one sign has no minimum to find.
            turns = near.min() <= 0 <= near.max()
            return bool(turns and np.abs(further).sum() <= 2 * np.abs(near).sum())
        return False

    def is_flat_at(self, scores: Doubles | float) -> bool:
        """Whether most of the gradient is on scores with no curvature, where Newton has no step."""
        gradient, hessian = self._derivatives(scores)
        size = np.abs(gradient)
        return bool(size[hessian <= 2 * LEAST_HESSIAN].sum() > size.sum() / 2)

    def mean_hessian(self, scores: Doubles | float) -> float:
        return float(self._derivatives(scores)[1].mean(dtype=np.float64))

    def best_constant(self, near_labels: bool = False) -> Doubles | None:
        """The score at which the gradients add up to zero. Hessians are often made up, so unused.

        A robust loss ignores rows that are far away, so its search has to start `near_labels`.
        """
        found = None
        if near_labels and self._spread and not self._has_groups:
            found = self._root_near_labels()
        if found is None:
            found = self._root(np.zeros(self._outputs), 1)
        self.found_constant = found
        return found

    def _root_near_labels(self) -> Doubles | None:
        with suppress(CheckrailError):
            for start in (float(np.median(self._labels)), self.mean_label):
                if self.gradient(start).any():
                    found = self._root(np.full(self._outputs, start), self._spread / 8)
                    if found is not None:
                        return found
        return None

    def _root(self, score: Doubles, step: float) -> Doubles | None:
        # Outputs may depend on one another, so each is solved several times.
        turns = 1 if self._outputs == 1 else 3
        for _ in range(turns):
            for output in range(self._outputs):
                if not self._solve_output(score, output, step):
                    return None
        return score

    def _solve_output(self, score: Doubles, output: int, step: float) -> bool:
        """Move `score[output]` to where its gradients add up to zero. False if they never do."""

        def slope(value: float) -> float:
            score[output] = value
            gradient = self.gradient(score).reshape(len(self._labels), -1)[:, output]
            total = float(gradient.sum(dtype=np.float64))
            if abs(total) <= 1e-6 * np.abs(gradient).sum(dtype=np.float64):
                return 0.0
            return total

        near = score[output]
        side = np.sign(slope(near))
        if side == 0:
            return True
        for doubling in range(_DOUBLINGS):
            far = near - side * step * 2.0**doubling
            try:
                is_beyond = slope(far) * side <= 0
            except CheckrailError:
                return False
            if is_beyond:
                score[output] = brentq(slope, near, far, xtol=1e-9 * step, rtol=1e-9)
                return True
            near = far
        return False

    @property
    def mean_label(self) -> float:
        return float(self._labels.mean())

    @property
    def _has_classes(self) -> bool:
        are_classes = np.isin(self._labels, range(max(self._outputs, 2))).all()
        return bool(are_classes) and not self._has_groups

    @property
    def _spread(self) -> float:
        return float(self._labels.std())
