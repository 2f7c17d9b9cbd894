"""Turn parameters that name checkrail's plugins into ones that stock LightGBM takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from checkrail.core import discovery
from checkrail.core.findings import Finding, warning
from checkrail.core.options import Options
from checkrail.lightgbm import FRAMEWORK
from checkrail.lightgbm.chunked import ChunkedObjective
from checkrail.lightgbm.derivatives.on_threads import MOST_THREADS
from checkrail.lightgbm.fitting.metrics import Metrics
from checkrail.lightgbm.fitting.parameters import OWN_KEYS, by_main_name, is_on, number
from checkrail.lightgbm.objectives import objective
from checkrail.lightgbm.scheduler import ApplySchedule, read_schedule

_BUILT_IN = (
    "regression regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse "
    "regression_l1 l1 mean_absolute_error mae huber fair poisson quantile mape "
    "mean_absolute_percentage_error gamma tweedie binary multiclass softmax multiclassova "
    "multiclass_ova ova ovr cross_entropy xentropy cross_entropy_lambda xentlambda lambdarank "
    "rank_xendcg xendcg xe_ndcg xe_ndcg_mart xendcg_mart custom none null na"
).split()

# Only built-in objectives read these. Each has its default, and what to use instead.
_IGNORED: dict[str, tuple[object, str]] = {
    "is_unbalance": (False, "Use objective_params: {alpha: balanced}."),
    "scale_pos_weight": (1, "Use objective_params: {alpha: [1, weight]}."),
    "pos_bagging_fraction": (1, "Use bagging_fraction, or sample the rows beforehand."),
    "neg_bagging_fraction": (1, "Use bagging_fraction, or sample the rows beforehand."),
    "sigmoid": (1, "Remove it."),
    "reg_sqrt": (False, "Transform the labels beforehand."),
    "alpha": (0.9, "A loss's own options go under objective_params."),
    "gamma": (None, "A loss's own options go under objective_params."),
}


@dataclass
class Setup:
    """`params` are for LightGBM, and `own` holds the keys that only checkrail reads."""

    params: dict[str, Any]
    own: dict[str, Any]
    callbacks: list[Callable[..., Any]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    objective: ChunkedObjective | None = None
    outputs: int = 1
    metrics: Metrics | None = None
    """Set when the objective's scores are the logits of classes."""

    @property
    def starts_from_average(self) -> bool:
        # The constant of a linear leaf cannot be set, so nothing can be folded into it.
        wanted = is_on(self.params, "boost_from_average", True)
        return self.metrics is not None and wanted and not is_on(self.params, "linear_tree")


def make_setup(given: Mapping[str, Any]) -> Setup:
    with Options("LightGBM parameters") as options:
        params = by_main_name(options.mapping("params", given), options)
        setup = Setup(params, {key: params.pop(key) for key in OWN_KEYS if key in params})
        if "learning_rate" in params and (rates := read_schedule(params["learning_rate"], options)):
            params["learning_rate"] = rates(0)
            setup.callbacks.append(ApplySchedule(rates))
        if setup.own.get("max_categories") is not None:
            options.integer("max_categories", setup.own["max_categories"], minimum=1)
        setup.outputs = int(number(params, "num_class", 1))
        with options.including():
            setup.objective = _objective(setup, options)
        if setup.objective is not None:
            params["objective"] = setup.objective
            setup.findings += _ignored(params, options)
            if setup.objective.classes(setup.outputs) is not None:
                setup.metrics = Metrics(params.get("metric"), setup.outputs, options)
                setup.callbacks.append(setup.metrics)
                params["metric"] = setup.metrics.for_lightgbm
        elif callable(params.get("objective")):
            setup.findings += _ignored(params, options)
    return setup


def _objective(setup: Setup, options: Options) -> ChunkedObjective | None:
    chosen, arguments = setup.params.get("objective"), setup.own.get("objective_params")
    plugins = discovery.declared(FRAMEWORK.group("objectives"))
    built_in = isinstance(chosen, str) and chosen.lower() in _BUILT_IN
    # LightGBM has a cross_entropy of its own, for one output and with no options.
    if (
        isinstance(chosen, str)
        and chosen in plugins
        and (arguments or setup.outputs > 1 or not built_in)
    ):
        arguments = options.mapping("objective_params", arguments or {})
        if (threads := int(number(setup.params, "num_threads", 0))) > 0:
            arguments.setdefault("threads", min(threads, MOST_THREADS))
        return objective(chosen, **arguments)
    if isinstance(chosen, str) and not built_in:
        options.choice("objective", chosen, [*plugins, *_BUILT_IN])
    elif arguments:
        problem = f"would be ignored by the objective {chosen!r}"
        options.refuse("objective_params", arguments, problem, f"Name one of {', '.join(plugins)}.")
    return chosen if isinstance(chosen, ChunkedObjective) else None


def _ignored(params: dict[str, Any], options: Options) -> Iterator[Finding]:
    if str(params.get("boosting")).lower() in ("rf", "random_forest"):
        problem, remedy = "does not work with a custom objective", "Use gbdt or dart."
        options.refuse("boosting", params["boosting"], problem, remedy)
    for name, (default, remedy) in _IGNORED.items():
        value = params.get(name)
        if value is not None and value != default and str(value).lower() != str(default).lower():
            problem = "is ignored with a custom objective"
            yield warning("option-ignored", name, value, problem, remedy)
