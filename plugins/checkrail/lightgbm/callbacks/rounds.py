"""What happens in each round of a run, and at its end. LightGBM's own loop calls it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import lightgbm
from lightgbm import Booster, CVBooster, Dataset
from lightgbm.callback import CallbackEnv, EarlyStopException

from checkrail.lightgbm.callbacks.initial_score import add_to_first_trees
from checkrail.lightgbm.callbacks.unfinished import RecodedBooster, UnfinishedBooster
from checkrail.lightgbm.fitting.calibration import HeldOut, calibrate
from checkrail.lightgbm.fitting.leaves import LeafFitter
from checkrail.lightgbm.fitting.metrics import HideFromEarlyStopping, Result
from checkrail.lightgbm.fitting.run import Run
from checkrail.lightgbm.inputs.parameters import is_on, number
from checkrail.lightgbm.models import model_text
from checkrail.lightgbm.models.links import Doubles, Link
from checkrail.lightgbm.models.record import ALIAS, encode

Callback = Callable[[CallbackEnv], None]


@dataclass(eq=False)
class _Step:
    """A callback with the two attributes by which LightGBM sorts them."""

    function: Callback
    order: float
    before_iteration: bool = False

    def __call__(self, env: CallbackEnv) -> None:
        self.function(env)


class Rounds:
    """The model is finished inside LightGBM's loop, so that a tracker around it gets it whole.

    `initial_scores` has an entry for each booster by the time that training starts.
    """

    def __init__(
        self, run: Run, initial_scores: Sequence[Doubles | None], held_out: HeldOut | None = None
    ) -> None:
        self._run, self._initial_scores, self._held_out = run, initial_scores, held_out
        self._fold_back = run.setup.fold_back
        self._edits = run.link is not None or self._fold_back is not None
        self._finishes = self._edits or held_out is not None
        # LightGBM does not see the earlier model of a run on recoded columns. cv counts from 0.
        self._unseen_rounds = 0
        if self._fold_back is not None and run.setup.earlier is not None and not run.use.has_folds:
            self._unseen_rounds = run.setup.earlier.rounds
        self._is_finished = False
        self._fitters: list[LeafFitter] = []
        self._evaluated: dict[int, Doubles] = {}
        self.params = dict(run.params)
        # LightGBM would make this callback itself, and the end of training would pass unseen.
        self._patience = self.params.pop("early_stopping_round", None) if self._finishes else None

    def evaluate(self, scores: Doubles, labels: Any, weights: Any) -> list[Result]:
        """The metrics that LightGBM would get wrong. It has to come before any custom metric."""
        self._catch_up()
        self._evaluated[scores.ctypes.data] = scores
        metrics = self._run.metrics
        return [] if metrics is None else metrics.evaluate(scores, labels, weights)

    def feval(self, functions: Sequence[Callable[..., Any]]) -> Any:
        if self._run.metrics is None:
            return list(functions) or None

        def evaluate(scores: Doubles, dataset: Dataset) -> list[Result]:
            results = self.evaluate(scores, dataset.get_label(), dataset.get_weight())
            for function in functions:
                result = function(self._run.for_feval(scores), dataset)
                results += result if isinstance(result, list) else [result]
            return results

        return evaluate

    def callbacks(self, given: Sequence[Any] | None, own: Sequence[Any] = ()) -> list[Any]:
        """checkrail's `own` callbacks get the booster itself."""
        run, theirs = self._run, list(dict.fromkeys(given or ()))
        own = [*own, *run.setup.callbacks]
        if not self._finishes:
            return [*own, *theirs]
        if self._patience is not None and self._patience > 0:
            stop = lightgbm.early_stopping(
                self._patience,
                first_metric_only=is_on(self.params, "first_metric_only"),
                verbose=number(self.params, "verbosity", 1) > 0,
                min_delta=number(self.params, "early_stopping_min_delta", 0.0),
            )
            theirs.append(stop)
        steps: list[Any] = [
            *map(self._counting_all_rounds, own),
            _Step(self._before_round, math.inf, before_iteration=True),
            _Step(self._after_round, -math.inf),
            _Step(self._after_all_callbacks, math.inf),
        ]
        for position, callback in enumerate(theirs):
            order = getattr(callback, "order", position - len(theirs))
            is_before = getattr(callback, "before_iteration", False)
            steps.append(_Step(partial(self._call, callback), order, is_before))
        stops_early = any(hasattr(callback, "stopping_rounds") for callback in theirs)
        if run.metrics and run.metrics.unasked and run.use.has_fevals and stops_early:
            steps.append(HideFromEarlyStopping(run.metrics.unasked))
        return steps

    def finished_text(
        self, text: str, fold: int = 0, *, has_first_trees: bool = True, importance: str = "split"
    ) -> str:
        """A model's text during training, as it would be if training ended now."""
        run = self._run
        if self._is_finished:
            return text
        if run.link is not None:
            initial = self._initial_scores[fold]
            has_first_trees = has_first_trees and "\nTree=" in text
            if run.has_linear_leaves and initial is not None and has_first_trees:
                # No call sets the constant of a linear leaf.
                text = model_text.rescaled(text, 1, initial.tolist())
            text = model_text.with_record(model_text.with_link(text, run.link), run.record)
        return text if self._fold_back is None else self._fold_back.text(text, importance)

    def _counting_all_rounds(self, callback: Any) -> _Step:
        is_before = getattr(callback, "before_iteration", False)
        return _Step(lambda env: callback(self._counted(env)), callback.order, is_before)

    def _counted(self, env: CallbackEnv) -> CallbackEnv:
        return replace(
            env,
            iteration=env.iteration + self._unseen_rounds,
            begin_iteration=env.begin_iteration + self._unseen_rounds,
            end_iteration=env.end_iteration + self._unseen_rounds,
        )

    def _before_round(self, env: CallbackEnv) -> None:
        run = self._run
        if run.setup.drops_trees_when_read and env.iteration == env.begin_iteration:
            # dart.hpp leaves `is_update_score_cur_iter_` uninitialised, so a first read of the
            # scores may take a random draw or not. This read comes before LightGBM seeds them.
            for booster in _boosters(env):
                booster.eval_train(lambda scores, dataset: [])
        if run.refits and run.objective is not None and not self._fitters:
            largest_step = max(number(run.params, "max_delta_step", 0), 0) or math.inf
            self._fitters = [LeafFitter(b, run.objective, largest_step) for b in _boosters(env)]
        for fitter in self._fitters:
            fitter.is_behind = True

    def _catch_up(self) -> None:
        for fitter in self._fitters:
            fitter.catch_up()

    def _after_round(self, env: CallbackEnv) -> None:
        self._catch_up()
        if env.iteration == env.begin_iteration and not self._run.has_linear_leaves:
            for booster, score in zip(_boosters(env), self._initial_scores, strict=True):
                if score is not None:
                    add_to_first_trees(booster, score)
        if self._run.metrics is not None:
            self._run.metrics.put_in_order(env.evaluation_result_list or [])

    def _call(self, callback: Callback, env: CallbackEnv) -> None:
        try:
            callback(replace(self._counted(env), model=self._shown(env)) if self._edits else env)
        except EarlyStopException as stop:
            self._finish(env, stop.best_iteration + 1 - self._unseen_rounds)
            raise

    def _shown(self, env: CallbackEnv) -> Any:
        drops = self._run.setup.drops_trees_when_read
        kind = UnfinishedBooster if self._fold_back is None else RecodedBooster
        shown = [
            kind(booster, partial(self.finished_text, fold=fold), drops)
            for fold, booster in enumerate(_boosters(env))
        ]
        if not isinstance(env.model, CVBooster):
            return shown[0]
        folds = CVBooster()
        folds.boosters = shown
        return folds

    def _after_all_callbacks(self, env: CallbackEnv) -> None:
        if env.iteration + 1 == env.end_iteration:
            self._finish(env, -1)

    def _finish(self, env: CallbackEnv, best_rounds: int) -> None:
        run, link = self._run, self._run.link
        stays_open = run.stays_open
        for fold, booster in enumerate(_boosters(env)):
            if link is not None and stays_open:
                _link_in_place(booster, link)
            elif not stays_open:
                text = booster.model_to_string(-1 if self._held_out is None else best_rounds)
                booster.model_from_string(self.finished_text(text, fold))
            if self._fold_back is not None:
                booster.params = self._fold_back.params(booster.params)
            if link is not None:
                booster.params |= {"objective": link.marker, ALIAS: encode(run.record)}
            if self._held_out is not None:
                calibrate(booster, self._held_out, run.record)
        if stays_open and link is not None:
            # The booster hands out these very arrays again, although it now has a link function.
            for scores in self._evaluated.values():
                scores[...] = link(scores)
        self._is_finished = not stays_open


def _link_in_place(booster: Booster, link: Link) -> None:
    if link.name != "identity":
        options = {"objective": link.built_in, "num_class": link.outputs, "sigmoid": 1}
        booster.reset_parameter(options)


def _boosters(env: CallbackEnv) -> list[Booster]:
    return env.model.boosters if isinstance(env.model, CVBooster) else [env.model]
