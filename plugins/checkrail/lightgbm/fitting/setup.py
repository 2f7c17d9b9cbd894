"""Turn parameters that name checkrail's plugins into ones that stock LightGBM takes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from checkrail.core import discovery
from checkrail.core.codes import BAD_OPTION, OPTION_IGNORED
from checkrail.core.errors import BadTypeError
from checkrail.core.findings import Finding, quoted
from checkrail.core.options import Options, suggest
from checkrail.lightgbm import codes
from checkrail.lightgbm.chunked import WHOLE, ChunkedObjective
from checkrail.lightgbm.derivatives.fobj import Fobj, takes_labels_first
from checkrail.lightgbm.fitting import record as records
from checkrail.lightgbm.fitting.continuing import EarlierModel, for_resuming
from checkrail.lightgbm.fitting.fold_back import FoldBack
from checkrail.lightgbm.fitting.links import MARKERS
from checkrail.lightgbm.fitting.parameters import (
    OWN_KEYS,
    VERSION,
    by_main_name,
    is_on,
    listed,
    main_names,
    number,
    overruled,
    read_flag,
    read_numbers,
)
from checkrail.lightgbm.fitting.pitfalls import ignored_options
from checkrail.lightgbm.formula import Formula
from checkrail.lightgbm.framework import FRAMEWORK
from checkrail.lightgbm.losses import CrossEntropy, Focal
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
# A record can bring back only these, as anything else would take an import.
_OWN_LOSSES = {Focal: "focal", CrossEntropy: "cross_entropy"}


@dataclass
class Setup:
    """`params` are for LightGBM, and `own` holds the keys that only checkrail reads.

    Only this module writes to it.
    """

    params: dict[str, Any]
    own: dict[str, Any]
    callbacks: list[Callable[..., Any]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    fevals: list[Callable[..., Any]] = field(default_factory=list)
    record: records.Record = field(default_factory=dict)
    importance: str = "split"
    """The kind of feature importance that is written into files."""

    for_resuming: records.Record = field(default_factory=dict)
    objective: ChunkedObjective | None = None
    earlier: EarlierModel | None = None
    outputs: int = 1
    earlier_link: str | None = None
    """That of the model which is continued, or whose `params` these are."""

    fold: FoldBack | None = None
    """Where the run trains on recoded columns, the way back to the user's."""

    @property
    def drops_trees_when_read(self) -> bool:
        """Whether reading the training scores starts dart's next round, changing the model."""
        return self.objective is not None and str(self.params.get("boosting")).lower() == "dart"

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
        """LightGBM skips them. Beside a custom metric, people give its name to turn off others."""
        if has_fevals:
            return
        for name in listed(self.params.get("metric")):
            if name.lower() not in (*_METRICS, *_BUILT_IN):
                yield codes.OPTION_UNUSED(
                    place="metric",
                    problem=f"{quoted(name)} is no metric of LightGBM's, and would be ignored.",
                    remedy=suggest(name, [*_METRICS, *_BUILT_IN]),
                    value=name,
                )

    @property
    def init_model(self) -> Any:
        return None if self.earlier is None or self.fold is not None else self.earlier.model


def make_setup(
    given: Mapping[str, Any],
    init_model: Any = None,
    notes: records.Record | None = None,
    *,
    objective_is_default: bool = False,
    importance: str = "split",
) -> Setup:
    """`notes` are further entries for the model's record.

    An estimator fills in an objective that the user left out, and says so.
    """
    with Options("LightGBM parameters") as options:
        params = by_main_name(options.mapping("params", given))
        earlier = None if init_model is None else EarlierModel.read(init_model)
        if earlier is not None:
            earlier.fill_in(params, options)
        resumed = for_resuming(params)
        _check_patience(params)
        read_numbers(params, options)
        own = {key: params.pop(key) for key in OWN_KEYS if key in params}
        setup = Setup(params, own, earlier=earlier, importance=importance, for_resuming=resumed)
        if "learning_rate" in params and (rates := read_schedule(params["learning_rate"], options)):
            params["learning_rate"] = rates(0)
            setup.callbacks.append(ApplySchedule(rates))
        for name in listed(setup.own.get("preflight_ignore")):
            options.choice("preflight_ignore", name, codes.IGNORABLE)
        if params.get("output_model"):
            params["output_model"] = options.path("output_model", params["output_model"])
        if setup.own.get("objective_params") is not None:
            given_options = setup.own["objective_params"]
            setup.own["objective_params"] = options.mapping("objective_params", given_options)
        stated = [] if objective_is_default else _stated(setup)
        copied = records.decode(params.get(records.KEY))
        _restore_objective(setup, options)
        setup.outputs = int(number(params, "num_class", 1))
        with options.including():
            setup.fevals = _fevals(setup.own.get("feval"), options)
        with options.including():
            _set_objective(setup, options)
            _check_calibration(setup, options)
    _pass_on_overruled(setup, given)
    if earlier is not None:
        setup.earlier_link = earlier.link
    elif copied.get("objective") == setup.record.get("objective"):
        setup.earlier_link = copied.get("link")
    setup.record |= notes or {}
    if setup.record:
        params.pop(records.KEY, None)
        params[records.ALIAS] = records.encode(setup.record)
    setup.findings += ignored_options(params, callable(params.get("objective")))
    if setup.earlier is not None:
        as_saved = records.decode(params.get(records.ALIAS))
        setup.findings += setup.earlier.findings(params, as_saved, stated)
        params |= setup.earlier.fresh_seeds(params)
    return setup


def is_built_in(params: Mapping[str, Any]) -> bool:
    """LightGBM has a `cross_entropy` of its own, for one output and with no options."""
    name = params.get("objective")
    if name == "cross_entropy":
        has_options = params.get("objective_params") or _favours_rare_class(params)
        return not has_options and number(params, "num_class", 1) == 1
    return isinstance(name, str) and name.lower() in _BUILT_IN


def _stated(setup: Setup) -> list[str]:
    """What the user said of the loss. The rest comes from defaults."""
    stated = ["objective", *(setup.own.get("objective_params") or ())]
    if isinstance(setup.params.get("objective"), ChunkedObjective):
        stated += ["gamma", "alpha", "hessian", "sample"]
    if "loss" in stated:
        stated.append("sample")
    if _favours_rare_class(setup.params):
        stated.append("alpha")
    return stated


def _favours_rare_class(params: Mapping[str, Any]) -> bool:
    return is_on(params, "is_unbalance") or number(params, "scale_pos_weight", 1) != 1


def _check_patience(params: dict[str, Any]) -> None:
    key = "early_stopping_round"
    if isinstance(rounds := params.get(key), str):
        raise BadTypeError(
            BAD_OPTION(
                place=key,
                problem=f"{quoted(rounds)} is text.",
                remedy="Give a whole number.",
                value=rounds,
            )
        )
    if rounds == 0 and VERSION < (4, 4):
        # A loaded model's parameters say so, and that LightGBM refuses it.
        del params[key]


def _pass_on_overruled(setup: Setup, given: Mapping[str, Any]) -> None:
    """LightGBM warns of these itself. Before 4.6, though, any spelling of the rounds may win."""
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


def _restore_objective(setup: Setup, options: Options) -> None:
    """Where none is named, that of the model whose `params` these are, or which is continued."""
    params = setup.params
    if recorded := records.decode(params.get(records.KEY)):
        del params[records.KEY]
    recorded = recorded or (setup.earlier.record if setup.earlier else {})
    if "objective" not in recorded or str(params.get("objective")).lower() not in (
        *_NO_OBJECTIVE,
        *MARKERS,
    ):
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
    _weigh_classes(setup, options)
    if setup.objective is None:
        return
    params["objective"] = setup.objective
    if str(params.get("boosting")).lower() in ("rf", "random_forest"):
        options.refuse(
            "boosting",
            params["boosting"],
            problem=f"{quoted(params['boosting'])} does not work with a custom objective.",
            remedy="Use gbdt or dart.",
        )
    setup.record = _described(setup.objective, given, setup)


def _weigh_classes(setup: Setup, options: Options) -> None:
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
    setup.objective = copy.copy(setup.objective)
    setup.objective.function = loss = copy.copy(loss)
    loss.alpha, loss.balanced = alpha, balanced


def _objective(setup: Setup, options: Options) -> ChunkedObjective | None:
    chosen, arguments = setup.params.get("objective"), setup.own.get("objective_params")
    plugins = discovery.declared(FRAMEWORK.group("objectives"))
    name = str(chosen) if isinstance(chosen, str) else None
    built_in = is_built_in(setup.params | setup.own)
    if name is not None and is_import_path(name):
        chosen = imported("objective", name)
    is_plugin = name in plugins and not built_in
    if is_plugin or (callable(chosen) and not isinstance(chosen, ChunkedObjective)):
        # Nobody asked for a bare function to be called from several threads.
        arguments = ({} if name else {"chunk_rows": WHOLE}) | (arguments or {})
        if is_plugin:
            made = objective(chosen, **arguments)  # type: ignore[arg-type]
        else:
            function = chosen if takes_labels_first(chosen) else Fobj(chosen)  # type: ignore[arg-type]
            made = options.construct(ChunkedObjective, {"function": function, **arguments})
        if made is not None and (threads := int(number(setup.params, "num_threads", 0))) > 0:
            made._cores = threads
        return made
    if not (built_in or chosen is None or callable(chosen)):
        options.refuse(
            "objective",
            chosen,
            problem=f"{quoted(chosen)} is not a known choice.",
            remedy="For your own function, write module:name. "
            + suggest(chosen, [*plugins, *_BUILT_IN]),
        )
    elif arguments:
        options.refuse(
            "objective_params",
            arguments,
            problem=f"{quoted(arguments)} would be ignored by the objective {quoted(chosen)}.",
            remedy=f"Name one of {', '.join(plugins)}.",
        )
    return chosen if isinstance(chosen, ChunkedObjective) else None


def _described(chunked: ChunkedObjective, given: Any, setup: Setup) -> records.Record:
    function: Any = chunked.function
    if name := _OWN_LOSSES.get(type(function)):
        options = {"gamma": function.gamma} if name == "focal" else {}
        options["alpha"] = "balanced" if function.balanced else function.alpha
        options["hessian"] = "exact" if function.exact else "safe"
    elif isinstance(function, Formula):
        called = getattr(function.loss, "__name__", type(function.loss).__name__)
        name, options = f"formula {called}", {"hessian": "exact" if function.exact else "safe"}
        options["sample"] = function.sample(setup.outputs)
    elif isinstance(given, str):
        name, options = given, dict(setup.own.get("objective_params") or {})
    else:
        function = getattr(function, "fobj", function)
        name, options = f"function {getattr(function, '__name__', type(function).__name__)}", {}
    return {"objective": name, "options": options, "outputs": setup.outputs}


def _fevals(given: Any, options: Options) -> list[Callable[..., Any]]:
    entries = (
        given if isinstance(given, (list, tuple)) else [given] if callable(given) else listed(given)
    )
    for entry in entries:
        if not (callable(entry) or is_import_path(entry)):
            options.refuse(
                "feval",
                entry,
                problem=f"{quoted(entry)} is no function.",
                remedy="Write module:name.",
            )
            return []
    return [entry if callable(entry) else imported("feval", entry) for entry in entries]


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
