"""Turn parameters that name checkrail's plugins into ones that stock LightGBM takes."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightgbm import Booster

from checkrail.core import discovery
from checkrail.core.codes import BAD_OPTION, OPTION_IGNORED
from checkrail.core.errors import BadTypeError
from checkrail.core.findings import Finding, quoted
from checkrail.core.options import Options, suggest
from checkrail.lightgbm import codes
from checkrail.lightgbm.chunked import WHOLE, ChunkedObjective
from checkrail.lightgbm.derivatives.fobj import Fobj, function_name, takes_labels_first
from checkrail.lightgbm.fitting.continuing import EarlierModel, for_resuming
from checkrail.lightgbm.fitting.metrics import CustomMetric
from checkrail.lightgbm.fitting.pitfalls import ignored_options
from checkrail.lightgbm.formula import Formula
from checkrail.lightgbm.framework import FRAMEWORK
from checkrail.lightgbm.inputs.parameters import (
    OWN_KEYS,
    VERSION,
    as_list,
    by_main_name,
    is_dart,
    is_forest,
    is_on,
    main_names,
    number,
    overruled,
    rare_class_options,
    read_flag,
    read_numbers,
)
from checkrail.lightgbm.losses import CrossEntropy, Focal
from checkrail.lightgbm.models import record as records
from checkrail.lightgbm.models.fold_back import FoldBack
from checkrail.lightgbm.models.links import MARKERS
from checkrail.lightgbm.objectives import imported, is_import_path, objective
from checkrail.lightgbm.scheduler import ApplySchedule, read_schedule

_CLASSIFIERS = (
    "binary multiclass softmax multiclassova multiclass_ova ova ovr cross_entropy xentropy"
).split()
_NO_OBJECTIVE = ["custom", "none", "null", "na"]
_BUILT_IN = (
    "regression regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse "
    "regression_l1 l1 mean_absolute_error mae huber fair poisson quantile mape "
    "mean_absolute_percentage_error gamma tweedie cross_entropy_lambda xentlambda lambdarank "
    "rank_xendcg xendcg xe_ndcg xe_ndcg_mart xendcg_mart"
).split()
_BUILT_IN += _CLASSIFIERS + _NO_OBJECTIVE
_METRICS = (
    "auc auc_mu average_precision binary_error binary_logloss gamma_deviance kullback_leibler "
    "kldiv map mean_average_precision multi_error multi_logloss ndcg r2"
).split()
# Only these can be restored from a model's record. Any other would need an import.
_OWN_LOSSES = {Focal: "focal", CrossEntropy: "cross_entropy"}


@dataclass
class Setup:
    """`params` are for LightGBM, and `own` holds the keys that only checkrail reads.

    Only this module writes to it.
    """

    params: dict[str, Any]
    own: dict[str, Any]
    callbacks: list[ApplySchedule] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    fevals: list[CustomMetric] = field(default_factory=list)
    record: records.Record = field(default_factory=dict)
    importance: str = "split"
    """The kind of feature importance that is written into files."""

    for_resuming: records.Record = field(default_factory=dict)
    objective: ChunkedObjective | None = None
    earlier: EarlierModel | None = None
    outputs: int = 1
    earlier_link: str | None = None
    """The link of the model that is continued, or of the model whose `params` were passed."""

    fold_back: FoldBack | None = None
    """Where the run trains on recoded columns, the way back to the user's."""

    @property
    def drops_trees_when_read(self) -> bool:
        """Whether reading the training scores starts dart's next round, changing the model."""
        # See GetTrainingScore in https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/boosting/dart.hpp
        return self.objective is not None and is_dart(self.params)

    @property
    def formula(self) -> Formula | None:
        function = getattr(self.objective, "function", None)
        return function if isinstance(function, Formula) else None

    @property
    def calibrates(self) -> bool:
        return is_on(self.own, "calibrate")

    @property
    def may_classify(self) -> bool:
        """A custom objective's link is settled only when the labels are known."""
        return (
            self.objective is not None or str(self.params.get("objective")).lower() in _CLASSIFIERS
        )

    def unknown_metrics(self, has_fevals: bool) -> Iterator[Finding]:
        """LightGBM skips unknown names. Beside a custom metric, one may just turn others off."""
        if has_fevals:
            return
        for name in as_list(self.params.get("metric")):
            if name.lower() not in (*_METRICS, *_BUILT_IN):
                yield codes.OPTION_UNUSED(
                    place="metric",
                    problem=f"{quoted(name)} is no metric of LightGBM's, and would be ignored.",
                    remedy=suggest(name, [*_METRICS, *_BUILT_IN]),
                    value=name,
                )

    @property
    def init_model(self) -> Booster | None:
        """What LightGBM is given. It cannot continue a model on recoded columns."""
        if self.earlier is None or self.fold_back is not None:
            return None
        return self.earlier.model


def make_setup(
    given: Mapping[str, Any],
    init_model: object = None,
    notes: records.Record | None = None,
    *,
    objective_is_default: bool = False,
    importance: str = "split",
) -> Setup:
    """Check a run's parameters, and load the objective and the schedule that they name.

    `notes` are further entries for the model's record. An estimator sets `objective_is_default`
    if the user left the objective out, because scikit-learn's interface then fills one in.
    """
    with Options("LightGBM parameters") as options:
        params = by_main_name(options.mapping("params", given))
        earlier = None
        if init_model is not None:
            earlier = EarlierModel.read(init_model)
            earlier.fill_in(params, options)
        resumed = for_resuming(params)
        _check_early_stopping(params)
        read_numbers(params, options)
        own = {key: params.pop(key) for key in OWN_KEYS if key in params}
        setup = Setup(params, own, earlier=earlier, importance=importance, for_resuming=resumed)
        _set_schedule(setup, options)
        for name in as_list(own.get("preflight_ignore")):
            options.choice("preflight_ignore", name, codes.IGNORABLE)
        if params.get("output_model"):
            params["output_model"] = options.path("output_model", params["output_model"])
        if own.get("objective_params") is not None:
            own["objective_params"] = options.mapping("objective_params", own["objective_params"])

        stated = [] if objective_is_default else _stated(setup)
        # Parameters that were copied from a trained booster bring its record with them.
        copied_record = records.decode(params.get(records.KEY))
        if copied_record:
            del params[records.KEY]
            _restore_objective(setup, copied_record, options)
        elif earlier is not None:
            _restore_objective(setup, earlier.record, options)
        setup.outputs = int(number(params, "num_class", 1))
        with options.including():
            setup.fevals = _fevals(own.get("feval"), options)
        with options.including():
            _set_objective(setup, options)
            _check_calibration(setup, options)

    _pass_on_overruled(setup, given)
    if earlier is not None:
        setup.earlier_link = earlier.link
    elif copied_record.get("objective") == setup.record.get("objective"):
        setup.earlier_link = copied_record.get("link")
    setup.record |= notes or {}
    if setup.record:
        params.pop(records.KEY, None)
        params[records.ALIAS] = records.encode(setup.record)
    setup.findings += ignored_options(params, custom=callable(params.get("objective")))
    if earlier is not None:
        # Compare the records as files hold them, where a tuple has become a list.
        as_saved = records.decode(params.get(records.ALIAS))
        setup.findings += earlier.findings(params, as_saved, stated)
        params |= earlier.fresh_seeds(params)
    return setup


def is_built_in(params: Mapping[str, Any]) -> bool:
    """LightGBM has a `cross_entropy` of its own, for one output and with no options."""
    name = params.get("objective")
    if name == "cross_entropy":
        has_options = params.get("objective_params") or rare_class_options(params)
        return not has_options and number(params, "num_class", 1) == 1
    return isinstance(name, str) and name.lower() in _BUILT_IN


def _stated(setup: Setup) -> list[str]:
    """What the user said of the loss. The rest comes from defaults."""
    stated = ["objective", *(setup.own.get("objective_params") or ())]
    if isinstance(setup.params.get("objective"), ChunkedObjective):
        stated += ["gamma", "alpha", "hessian", "sample"]
    if "loss" in stated:
        stated.append("sample")
    if rare_class_options(setup.params):
        stated.append("alpha")
    return stated


def _set_schedule(setup: Setup, options: Options) -> None:
    if "learning_rate" not in setup.params:
        return
    schedule = read_schedule(setup.params["learning_rate"], options)
    if schedule is not None:
        setup.params["learning_rate"] = schedule(0)
        setup.callbacks.append(ApplySchedule(schedule))


def _check_early_stopping(params: dict[str, Any]) -> None:
    key = "early_stopping_round"
    rounds = params.get(key)
    if isinstance(rounds, str):
        raise BadTypeError(
            BAD_OPTION(
                place=key,
                problem=f"{quoted(rounds)} is text.",
                remedy="Give a whole number.",
                value=rounds,
            )
        )
    if rounds == 0 and VERSION < (4, 4):
        # A loaded model's parameters have this 0, which train refuses before 4.4.
        del params[key]


def _pass_on_overruled(setup: Setup, given: Mapping[str, Any]) -> None:
    """Pass on the spellings that lose to another, so that LightGBM warns of them itself."""
    # Before 4.6, train lets any spelling of the rounds win, so there the loser is taken out:
    # https://github.com/lightgbm-org/LightGBM/blob/v4.3.0/python-package/lightgbm/engine.py
    for key, value in overruled(given).items():
        if VERSION < (4, 6) and main_names()[key] == "num_iterations":
            finding = OPTION_IGNORED(
                place=key,
                problem=f"{quoted(value)} is overruled, as the rounds are given twice.",
                remedy="Keep one.",
                value=value,
            )
            setup.findings.append(finding)
        else:
            setup.params[key] = value


def _restore_objective(setup: Setup, recorded: records.Record, options: Options) -> None:
    """If the parameters name no objective, take the one in an earlier model's record."""
    params = setup.params
    names_none = str(params.get("objective")).lower() in (*_NO_OBJECTIVE, *MARKERS)
    if "objective" not in recorded or not names_none:
        return
    if recorded["objective"] not in _OWN_LOSSES.values():
        options.refuse(
            "objective",
            None,
            problem=f"It is not given, and the model was trained with {recorded['objective']}.",
            remedy="Give that objective again.",
        )
        return
    params["objective"] = recorded["objective"]
    params.setdefault("num_class", recorded["outputs"])
    setup.own["objective_params"] = recorded["options"] | (setup.own.get("objective_params") or {})


def _set_objective(setup: Setup, options: Options) -> None:
    params, given = setup.params, setup.params.get("objective")
    setup.objective = _objective(setup, options)
    _rare_class_options_as_alpha(setup, options)
    if setup.objective is None:
        return
    params["objective"] = setup.objective
    if is_forest(params):
        options.refuse(
            "boosting",
            params["boosting"],
            problem=f"{quoted(params['boosting'])} does not work with a custom objective.",
            remedy="Use gbdt or dart.",
        )
    setup.record = _record_of(setup.objective, given, setup)


def _rare_class_options_as_alpha(setup: Setup, options: Options) -> None:
    """For checkrail's own losses, LightGBM's two options for rare classes stand for an `alpha`."""
    params, loss = setup.params, getattr(setup.objective, "function", None)
    if setup.objective is None or not isinstance(loss, Focal):
        return
    weight = number(params, "scale_pos_weight", 1)
    if is_on(params, "is_unbalance"):
        key, alpha, balanced = "is_unbalance", None, True
    elif weight != 1 and setup.outputs == 1:
        options.number("scale_pos_weight", weight, above=0)
        key, alpha, balanced = "scale_pos_weight", (1.0, weight), False
    else:
        return
    if (loss.alpha, loss.balanced) not in ((None, False), (alpha, balanced)):
        options.refuse(
            key,
            params[key],
            problem=f"{quoted(params[key])} and the objective's alpha both weigh the classes.",
            remedy="Keep one of them.",
        )
    del params[key]
    # The user's own objects stay as they are.
    weighted = copy.copy(loss)
    weighted.alpha, weighted.balanced = alpha, balanced
    setup.objective = copy.copy(setup.objective)
    setup.objective.function = weighted


def _objective(setup: Setup, options: Options) -> ChunkedObjective | None:
    """The custom objective that the parameters give, or None for a built-in one."""
    chosen, arguments = setup.params.get("objective"), setup.own.get("objective_params") or {}
    plugins = discovery.declared(FRAMEWORK.group("objectives"))
    built_in = is_built_in(setup.params | setup.own)
    if isinstance(chosen, str) and chosen in plugins and not built_in:
        return _on_threads_of(setup, objective(str(chosen), **arguments))
    if is_import_path(chosen):
        chosen = imported("objective", str(chosen))
    elif callable(chosen) and not isinstance(chosen, ChunkedObjective):
        # Nobody asked for a bare function to be called from several threads.
        arguments = {"chunk_rows": WHOLE} | arguments

    if callable(chosen) and not isinstance(chosen, ChunkedObjective):
        function = chosen if takes_labels_first(chosen) else Fobj(chosen)
        made = options.construct(ChunkedObjective, {"function": function, **arguments})
        return _on_threads_of(setup, made)
    if not (built_in or chosen is None or callable(chosen)):
        suggestion = suggest(chosen, [*plugins, *_BUILT_IN])
        options.refuse(
            "objective",
            chosen,
            problem=f"{quoted(chosen)} is not a known choice.",
            remedy=f"For your own function, write module:name. {suggestion}",
        )
    elif arguments:
        options.refuse(
            "objective_params",
            arguments,
            problem=f"{quoted(arguments)} would be ignored by the objective {quoted(chosen)}.",
            remedy=f"Name one of {', '.join(plugins)}.",
        )
    return chosen if isinstance(chosen, ChunkedObjective) else None


def _on_threads_of(setup: Setup, made: ChunkedObjective | None) -> ChunkedObjective | None:
    """An objective that was made from the parameters follows their `num_threads`."""
    threads = int(number(setup.params, "num_threads", 0))
    if made is not None and threads > 0:
        made._cores = threads
    return made


def _record_of(chunked: ChunkedObjective, given: object, setup: Setup) -> records.Record:
    """What a model file is to say of its objective. `given` is the parameter as the user set it."""
    function: object = chunked.function
    options: dict[str, object] = {}
    if isinstance(function, Focal) and type(function) in _OWN_LOSSES:
        name = _OWN_LOSSES[type(function)]
        if name == "focal":
            options["gamma"] = function.gamma
        options["alpha"] = "balanced" if function.balanced else function.alpha
        options["hessian"] = "exact" if function.exact else "safe"
    elif isinstance(function, Formula):
        name = f"formula {function_name(function.loss)}"
        options["hessian"] = "exact" if function.exact else "safe"
        options["sample"] = function.sample(setup.outputs)
    elif isinstance(given, str):
        name = given
        options.update(setup.own.get("objective_params") or {})
    else:
        name = f"function {function_name(getattr(function, 'fobj', function))}"
    return {"objective": name, "options": options, "outputs": setup.outputs}


def _fevals(given: object, options: Options) -> list[CustomMetric]:
    entries: list[Any]
    if isinstance(given, (list, tuple)):
        entries = list(given)
    elif callable(given):
        entries = [given]
    else:
        entries = as_list(given)
    functions = []
    for entry in entries:
        if callable(entry):
            functions.append(entry)
        elif is_import_path(entry):
            functions.append(imported("feval", entry))
        else:
            problem = f"{quoted(entry)} is no function."
            options.refuse("feval", entry, problem=problem, remedy="Write module:name.")
    return functions


def _check_calibration(setup: Setup, options: Options) -> None:
    given = setup.own.get("calibrate")
    read_flag(setup.own, "calibrate", options)
    if setup.calibrates and not setup.may_classify:
        options.refuse(
            "calibrate",
            given,
            problem=f"{quoted(given)} needs a model that predicts probabilities.",
            remedy="Use a classification objective.",
        )
