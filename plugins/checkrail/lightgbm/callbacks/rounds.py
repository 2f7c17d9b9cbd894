"""What happens in each round of a run, and at its end. LightGBM's own loop calls it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import lightgbm
from lightgbm import Booster, CVBooster, Dataset
from lightgbm.callback import CallbackEnv, EarlyStopException
from numpy.typing import ArrayLike

from checkrail.lightgbm.callbacks.initial_score import add_to_first_trees
from checkrail.lightgbm.callbacks.snapshots import Snapshots
from checkrail.lightgbm.callbacks.unfinished import RecodedBooster, UnfinishedBooster
from checkrail.lightgbm.fitting.calibration import HeldOut, calibrate
from checkrail.lightgbm.fitting.leaves import LeafFitter
from checkrail.lightgbm.fitting.metrics import CustomMetric, HideFromEarlyStopping, Result
from checkrail.lightgbm.fitting.run import Run
from checkrail.lightgbm.inputs.parameters import is_on, number
from checkrail.lightgbm.models import model_text
from checkrail.lightgbm.models.links import Doubles, Link
from checkrail.lightgbm.models.record import ALIAS, encode
from checkrail.lightgbm.scheduler import ApplySchedule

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
    """The callbacks and metrics of one run, around the user's own.

    The model gets its link in the last round, inside LightGBM's loop. So a tracker that wraps
    `lightgbm.train` gets the finished model.

    `initial_scores` has an entry for each booster by the time that training starts.
    """

    def __init__(
        self, run: Run, initial_scores: Sequence[Doubles | None], held_out: HeldOut | None = None
    ) -> None:
        self._run, self._initial_scores, self._held_out = run, initial_scores, held_out
        self._fold_back = run.setup.fold_back
        # Whether the model's text has to be edited, and whether the last round has anything to do.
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
        self._patience = None
        if self._finishes:
            # LightGBM would make this callback itself, and the end of training would pass unseen.
            self._patience = self.params.pop("early_stopping_round", None)

    def evaluate(
        self, scores: Doubles, labels: ArrayLike, weights: ArrayLike | None
    ) -> list[Result]:
        """The metrics that LightGBM would get wrong. It has to come before any custom metric."""
        self._catch_up()
        self._evaluated[scores.ctypes.data] = scores
        if self._run.metrics is None:
            return []
        return self._run.metrics.evaluate(scores, labels, weights)

    def feval(self, functions: Sequence[CustomMetric]) -> CustomMetric | list[CustomMetric] | None:
        """What to pass to LightGBM as `feval`: checkrail's metrics, and then the user's."""
        if self._run.metrics is None:
            return list(functions) or None

        def evaluate(scores: Doubles, dataset: Dataset) -> list[Result]:
            results = self.evaluate(scores, dataset.get_label(), dataset.get_weight())
            for function in functions:
                result = function(self._run.for_feval(scores), dataset)
                if isinstance(result, list):
                    results.extend(result)
                else:
                    results.append(result)
            return results

        return evaluate

    def callbacks(
        self, given: Sequence[Callback] | None, snapshots: Sequence[Snapshots] = ()
    ) -> list[Callback]:
        """All callbacks of the run. The user's get a booster that predicts as a finished one."""
        run = self._run
        theirs = list(dict.fromkeys(given or ()))
        own: list[Snapshots | ApplySchedule] = [*snapshots, *run.setup.callbacks]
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
        steps: list[Callback] = [
            *map(self._counting_all_rounds, own),
            _Step(self._before_round, math.inf, before_iteration=True),
            _Step(self._after_round, -math.inf),
            _Step(self._after_all_callbacks, math.inf),
        ]
        for position, callback in enumerate(theirs):
            # This is the order that LightGBM gives a callback that has none.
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
        if self._fold_back is not None:
            text = self._fold_back.text(text, importance)
        return text

    def _counting_all_rounds(self, callback: Snapshots | ApplySchedule) -> _Step:
        is_before = getattr(callback, "before_iteration", False)
        return _Step(lambda env: callback(self._counted(env)), callback.order, is_before)

    def _counted(self, env: CallbackEnv) -> CallbackEnv:
        """`env` with its rounds counted from the start of the earlier model."""
        return replace(
            env,
            iteration=env.iteration + self._unseen_rounds,
            begin_iteration=env.begin_iteration + self._unseen_rounds,
            end_iteration=env.end_iteration + self._unseen_rounds,
        )

    def _before_round(self, env: CallbackEnv) -> None:
        run = self._run
        if run.setup.drops_trees_when_read and env.iteration == env.begin_iteration:
            # DART leaves `is_update_score_cur_iter_` uninitialised, so a first read of the scores
            # may take a random draw or not. This read comes before LightGBM seeds the draws:
            # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/boosting/dart.hpp
            for booster in _boosters(env):
                booster.eval_train(lambda scores, dataset: [])
        if run.refits and run.objective is not None and not self._fitters:
            largest_step = number(run.params, "max_delta_step", 0)
            if largest_step <= 0:
                largest_step = math.inf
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
        """Call a user's callback, and finish the model if it stops the training."""
        shown = env
        if self._edits:
            shown = replace(self._counted(env), model=self._model_for_users(env))
        try:
            callback(shown)
        except EarlyStopException as stop:
            self._finish(env, stop.best_iteration + 1 - self._unseen_rounds)
            raise

    def _model_for_users(self, env: CallbackEnv) -> Booster | CVBooster:
        drops_trees = self._run.setup.drops_trees_when_read
        boosters = []
        for fold, booster in enumerate(_boosters(env)):
            finish = partial(self.finished_text, fold=fold)
            if self._fold_back is None:
                boosters.append(UnfinishedBooster(booster, finish, drops_trees))
            else:
                boosters.append(RecodedBooster(booster, finish, drops_trees, self._fold_back))
        if not isinstance(env.model, CVBooster):
            return boosters[0]
        folds = CVBooster()
        folds.boosters = boosters
        return folds

    def _after_all_callbacks(self, env: CallbackEnv) -> None:
        if env.iteration + 1 == env.end_iteration:
            self._finish(env, -1)

    def _finish(self, env: CallbackEnv, best_rounds: int) -> None:
        run, link = self._run, self._run.link
        stays_open = run.stays_open
        for fold, booster in enumerate(_boosters(env)):
            if not stays_open:
                # Calibration is fitted to the best round, so later ones are dropped.
                rounds = -1 if self._held_out is None else best_rounds
                booster.model_from_string(self.finished_text(booster.model_to_string(rounds), fold))
            elif link is not None:
                _link_in_place(booster, link)
            if self._fold_back is not None:
                booster.params = self._fold_back.users_params(booster.params)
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
    if isinstance(env.model, CVBooster):
        return env.model.boosters
    return [env.model]
