"""Work out a run from its parameters and labels, for `train`, `cv` and the estimators alike."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from lightgbm import Dataset

from checkrail.core.codes import BAD_OPTION
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Finding, quoted
from checkrail.core.options import Options
from checkrail.lightgbm import codes
from checkrail.lightgbm.chunked import ChunkedObjective, with_class_weights
from checkrail.lightgbm.derivatives.fobj import Fobj, Rows
from checkrail.lightgbm.fitting.leaves import UnitHessian
from checkrail.lightgbm.fitting.metrics import LOSS, Metrics, needing_a_link
from checkrail.lightgbm.fitting.pitfalls import check_built_in_labels
from checkrail.lightgbm.fitting.probing import Probe
from checkrail.lightgbm.fitting.setup import Setup
from checkrail.lightgbm.inputs.labels import class_totals
from checkrail.lightgbm.inputs.parameters import as_list, is_on, number, rare_class_options
from checkrail.lightgbm.losses import LEAST_HESSIAN
from checkrail.lightgbm.models import record as records
from checkrail.lightgbm.models.links import Doubles, Link

_LEAST_SHARE = 1e-15
_DEFAULT_MIN_SUM_HESSIAN = 1e-3


@dataclass(frozen=True)
class Use:
    """What the caller is going to do with the run."""

    validates: bool = True
    has_fevals: bool = False
    keeps_booster: bool = False
    needs_classes: bool = False
    shared_totals: list[float] | None = None
    """Where several machines train one model, the weight of each class on all of them."""

    has_folds: bool = False


@dataclass(frozen=True)
class Run:
    """`objective` and `link` are None for a built-in objective, which needs no help."""

    setup: Setup
    use: Use
    params: dict[str, Any]
    objective: ChunkedObjective | None = None
    link: Link | None = None
    refits: bool = False
    metrics: Metrics | None = None
    findings: tuple[Finding, ...] = ()
    best_constant: Doubles | None = None
    """The constant score that fits all the training rows best, if a test has already found it."""

    @classmethod
    def prepare(cls, setup: Setup, use: Use, data: Dataset | Rows) -> Run:
        """`data` is the constructed training set, or stands in for it."""
        params = dict(setup.params)
        if setup.objective is None:
            check_built_in_labels(params, np.asarray(data.get_label()))
            if not use.validates:
                return cls(setup, use, params)
            return cls(setup, use, params, findings=tuple(setup.unknown_metrics(use.has_fevals)))

        objective = copy.copy(setup.objective)
        stated_link = objective.stated_link(setup.outputs) or setup.earlier_link
        if setup.formula is not None:
            setup.formula.check(setup.outputs)
        probe = Probe(objective, data, setup.outputs)
        is_known = getattr(objective.function, "is_known", False)
        if not is_known:
            # Errors in the first call are the function's own. Later ones may be due to a test.
            probe.require_a_start()
            probe.require_descent()
            probe.require_minimum()
            probe.require_shaped_scores()
        link = _link(stated_link or probe.link() or "identity", setup, use)
        if link.name == "log":
            probe.require_logarithms()
        objective.link = link.name

        refits = objective.refit_leaves
        if refits is None:
            refits = link.name == "identity" and probe.lacks_curvature()
        if link.name == "identity" and not refits and data.get_group() is None:
            refits = _mend_curvature(probe, params, objective, setup)
        objective.needs_hessian = not refits
        if link.name == "softmax" and not is_known and probe.has_exact_diagonal():
            # All classes step at once, and overshoot. LightGBM's `multiclass` has this factor too.
            objective.hessian_factor = link.outputs / (link.outputs - 1)
        if link.classifies:
            _weigh_classes(objective, params, _totals(data, use, link), use)
        params["objective"] = UnitHessian(objective) if refits else objective

        run = cls(setup, use, params, objective, link, refits)
        run._refuse_conflicts()
        run = run._with_metrics(link)
        run.params[records.ALIAS] = records.encode(run.record)
        findings = tuple(run._findings(link, probe, stated_link is not None))
        return replace(run, findings=findings, best_constant=probe.found_constant)

    def _with_metrics(self, link: Link) -> Run:
        """Take the metrics over where LightGBM's own would be wrong, or where it has none."""
        formula = self.setup.formula
        names = [name.lower() for name in as_list(self.params.get("metric"))]
        reports_loss = formula is not None and (not names or LOSS in names)
        if link.name == "identity" and not self.refits and not reports_loss:
            return self
        # cv would average LightGBM's wrong values with ours, which have the same names.
        stays_open = self.stays_open and not self.use.has_folds
        with Options("LightGBM parameters") as options:
            metrics = Metrics(self.params, link, formula, stays_open, self.refits, options)
        return replace(self, metrics=metrics, params=self.params | {"metric": metrics.for_lightgbm})

    @property
    def record(self) -> records.Record:
        if self.link is None:
            return dict(self.setup.record)
        return self.setup.record | {"link": self.link.name}

    @property
    def has_linear_leaves(self) -> bool:
        return is_on(self.params, "linear_tree")

    @property
    def stays_open(self) -> bool:
        """Whether the finished booster keeps its datasets. Then its text cannot be edited."""
        needs_edits = self.refits or (self.has_linear_leaves and self.use.has_folds)
        return self.use.keeps_booster and not needs_edits and self.setup.fold_back is None

    @property
    def _fevals_are_raw(self) -> bool:
        """A metric beside a function for stock LightGBM was written for raw scores too."""
        return self.objective is not None and isinstance(self.objective.function, Fobj)

    def for_feval(self, scores: Doubles) -> Doubles:
        if self.link is None or self._fevals_are_raw:
            return scores
        return self.link(scores)

    def initial_score(self, data: Dataset | Rows) -> Doubles | None:
        """What LightGBM's `boost_from_average` gives only to its own objectives."""
        objective, link = self.objective, self.link
        if objective is None or link is None or self.setup.earlier is not None:
            return None
        is_asked = is_on(self.params, "boost_from_average")
        # A booster that stays open cannot take the score into its linear leaves.
        by_default = data.get_group() is None and not (self.has_linear_leaves and self.stays_open)
        if not is_on(self.params, "boost_from_average", by_default):
            return None
        if link.classifies:
            return _logits_of_shares(objective, _totals(data, self.use, link), link)
        if self.best_constant is not None and not self.use.has_folds:
            return self.best_constant
        probe = Probe(objective, data, link.outputs)
        score = probe.best_constant(near_labels=link.name == "identity")
        if score is None and is_asked:
            raise BAD_OPTION.refusal(
                place="boost_from_average",
                problem="The objective's gradients add up to zero at no constant score.",
                remedy="Turn it off.",
            )
        return score

    def _refuse_conflicts(self) -> None:
        params = self.params
        is_shared = number(params, "num_machines", 1) > 1
        with Options("LightGBM parameters") as options:
            if self.refits:
                for name in self._obstacles_to_refitting():
                    options.refuse(
                        "refit_leaves",
                        name,
                        problem=f"This loss's leaves are refitted, "
                        f"which does not work with {name}.",
                        remedy="Leave that out, or give the objective refit_leaves=False.",
                    )
            classifies = self.link is not None and self.link.classifies
            has_totals = classifies and self.use.shared_totals is not None
            if is_shared and not has_totals and is_on(params, "boost_from_average", True):
                options.refuse(
                    "boost_from_average",
                    True,
                    problem="Each machine would start from another score for this objective.",
                    remedy="Turn it off.",
                )
            if self.stays_open and self.has_linear_leaves and is_on(params, "boost_from_average"):
                options.refuse(
                    "boost_from_average",
                    True,
                    problem="A booster that is kept cannot take it into linear leaves.",
                    remedy="Remove it.",
                )

    def _obstacles_to_refitting(self) -> Iterator[str]:
        if self.setup.drops_trees_when_read:
            yield "boosting=dart"
        if self.has_linear_leaves:
            yield "linear_tree"
        if any(entry != "0" for entry in as_list(self.params.get("monotone_constraints"))):
            yield "monotone_constraints"
        if number(self.params, "num_machines", 1) > 1:
            yield "several machines"

    def _findings(self, link: Link, probe: Probe, is_link_stated: bool) -> Iterator[Finding]:
        params, use = self.params, self.use
        if self.metrics is None and use.validates:
            yield from self.setup.unknown_metrics(use.has_fevals)
        names = []
        if use.validates and link.name == "identity" and not is_link_stated:
            wanted = as_list(self.setup.params.get("metric"))
            if wanted:
                names = needing_a_link(wanted, are_logs=probe.is_least_at_log_of_label())
        if names:
            yield codes.METRIC_ON_RAW_SCORES(
                place="metric",
                problem=f"{quoted(names)} needs the objective's link, which its test cannot tell.",
                remedy="Give `link`: logit, softmax or log, or identity to keep the scores.",
                value=names,
            )
        # `_weigh_classes` has taken out those that it applies.
        for key in rare_class_options(params):
            yield codes.OPTION_UNUSED(
                place=key,
                problem=f"{quoted(params[key])} would be ignored with the link {link.name}.",
                remedy="Remove it, and weigh the rows.",
                value=params[key],
            )
        if link.classifies and not is_link_stated:
            yield codes.LINK_PROVED(
                place="the objective",
                problem=f"Its link is {link.name}, so its model predicts probabilities.",
                remedy="For raw scores, predict with raw_score=True or give link: identity.",
                value=link.name,
            )
        if use.has_fevals and link.classifies and not self._fevals_are_raw:
            yield codes.FEVAL_PROBABILITIES(
                place="feval",
                problem="It gets probabilities, as under a built-in objective, and not raw scores.",
                remedy="If it applies a softmax or a sigmoid itself, take that out.",
            )


def _mend_curvature(
    probe: Probe, params: dict[str, Any], objective: ChunkedObjective, setup: Setup
) -> bool:
    """Where Hessians are too small, LightGBM finds no split and stops.

    If they are merely tiny, lower its limit in `params`. If a formula has none, return True: its
    leaves have to be refitted.
    """
    with suppress(CheckrailError):
        start: Doubles | float | None = probe.mean_label
        if setup.formula is not None:
            start = probe.best_constant(near_labels=True)
        if start is None:
            return False
        if setup.formula is not None and objective.refit_leaves is None and probe.is_flat_at(start):
            return True
        hessian = probe.mean_hessian(start)
        # That limit is meant for Hessians near 1. Those of a relative error are 1 / label^2.
        is_tiny = 2 * LEAST_HESSIAN < hessian < _DEFAULT_MIN_SUM_HESSIAN
        if is_tiny and params.get("min_sum_hessian_in_leaf") is None:
            params["min_sum_hessian_in_leaf"] = hessian * _DEFAULT_MIN_SUM_HESSIAN
    return False


def _link(name: str, setup: Setup, use: Use) -> Link:
    link = Link(name, setup.outputs)
    if (name == "softmax" and link.outputs == 1) or (name == "log" and link.outputs > 1):
        raise BAD_OPTION.refusal(
            place="link",
            problem=f"No model file can apply {quoted(name)} to {link.outputs} outputs.",
            remedy="Give softmax for several classes, logit for two, and log for one output.",
            value=name,
        )
    if not link.classifies and (use.needs_classes or setup.calibrates):
        raise codes.LINK_UNKNOWN.refusal(
            place="the objective",
            problem="This run needs probabilities, and the scores are not known to be logits.",
            remedy="If they are, give the objective link='logit' or link='softmax'.",
        )
    return link


def _totals(data: Dataset | Rows, use: Use, link: Link) -> Doubles:
    if use.shared_totals is not None:
        return np.array(use.shared_totals)
    return class_totals(data.get_label(), data.get_weight(), max(link.outputs, 2))


def _weigh_classes(
    objective: ChunkedObjective, params: dict[str, Any], totals: Doubles, use: Use
) -> None:
    """Take LightGBM's two options for a rare class out of `params`, and apply them here."""
    for_these_rows = with_class_weights(objective.function, len(totals), lambda: totals)
    if use.shared_totals is not None:
        objective.function = for_these_rows
    if is_on(params, "is_unbalance"):
        objective.class_weights = totals.max() / totals.clip(_LEAST_SHARE)
        del params["is_unbalance"]
    elif len(totals) == 2 and number(params, "scale_pos_weight", 1) != 1:
        objective.class_weights = np.array([1, float(params.pop("scale_pos_weight"))])


def _logits_of_shares(objective: ChunkedObjective, totals: Doubles, link: Link) -> Doubles:
    function = with_class_weights(objective.function, len(totals), lambda: totals)
    if getattr(function, "is_known", False) and function.alpha is not None:
        totals = totals * np.asarray(function.alpha)
    if objective.class_weights is not None:
        totals = totals * objective.class_weights
    shares = np.maximum(totals / max(totals.sum(), _LEAST_SHARE), _LEAST_SHARE)
    if link.name == "softmax":
        return np.log(shares)
    return np.log(shares / np.maximum(1 - shares, _LEAST_SHARE))[-link.outputs :]
