"""What `checkrail nemo check --config` does: say what a run will make of each row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.findings import Finding
from checkrail.nemo import codes
from checkrail.nemo.buckets.section import SECTION
from checkrail.nemo.configs.lhotse_loaders import filters_in, with_plans
from checkrail.nemo.configs.training_config import Loader, TrainingConfig
from checkrail.nemo.data.config_files import as_list
from checkrail.nemo.loader import pitfalls
from checkrail.nemo.loader.tally import Tally
from checkrail.nemo.planning.given_data import survey_of
from checkrail.nemo.planning.survey import Survey, Surveyor

_SIGNS_OF_DATA = ("input_cfg", *pitfalls.SOURCE_KEYS)
_SIGNS_OF_A_LOADER = ("bucket_duration_bins", "batch_size", "batch_duration", *_SIGNS_OF_DATA)


def check_training(surveyor: Surveyor, manifests: Sequence[str], reading: dict[str, str]) -> Tally:
    """Check these manifests under a config, or with none given, those that it trains on."""
    config, report = surveyor.config, surveyor.report
    loaders = config.loaders()
    if not loaders or not any(key in loaders[0].settings for key in _SIGNS_OF_A_LOADER):
        raise BAD_CONFIG.refusal(
            place=config.path,
            problem="It has no loader.",
            remedy="Give a training config with model.train_ds, or a bucket plan.",
        )
    unused = list(_unused_filters(config))
    for finding in unused:
        report.add(finding)
    if unused:
        return Tally()
    tallies = []
    if manifests:
        loaders = loaders[:1]
    for loader in loaders:
        as_trained = loader
        if loader.uses_lhotse:
            planned = with_plans(loader.settings, config.most_tokens())
            if planned is not None:
                as_trained = replace(loader, settings=planned)
        survey = survey_of(surveyor, as_trained, manifests, reading)
        tallies.append(survey.tally)
        if not manifests:
            for finding in _findings_of(config, loader, survey):
                report.add(finding)
    return Tally.of(tallies)


def check_evaluation(surveyor: Surveyor) -> dict[str, Tally]:
    """The rows of `validation_ds` and `test_ds`, where they name data."""
    config, surveyor = surveyor.config, replace(surveyor, for_training=False)
    tallies = defaultdict(list)
    for name in filter(config.has_loader, ("validation_ds", "test_ds")):
        for loader in config.loaders(name):
            paths = loader.settings.get("manifest_filepath")
            # NeMo scores each path of a list by itself.
            for own in as_list(paths):
                one = replace(loader, settings=loader.settings | {"manifest_filepath": own})
                if any(one.settings.get(key) not in (None, "???") for key in _SIGNS_OF_DATA):
                    tallies[name].append(survey_of(surveyor, one, (), {}).tally)
    return {name: Tally.of(parts) for name, parts in tallies.items()}


def _cure(config: TrainingConfig) -> str:
    return f"`checkrail nemo adopt {config.path}` sets all that checkrail needs."


def _unused_filters(config: TrainingConfig) -> Iterator[Finding]:
    for name in filter(config.has_loader, ("train_ds", "validation_ds", "test_ds")):
        if not any(filters_in(config.raw(*config.model_keys, name, "input_cfg"))):
            continue
        loader = config.loader(name)
        if not loader.uses_lhotse:
            problem = "Its filter would never run, as use_lhotse is not true."
            yield codes.FILTER_UNUSED(place=loader.place, problem=problem, remedy="Set it to true.")
        elif loader.settings.get("multi_config"):
            problem = "Its filter would never run, as multi_config reads only its parts."
            yield codes.FILTER_UNUSED(place=loader.place, problem=problem, remedy=_cure(config))


def _findings_of(config: TrainingConfig, loader: Loader, survey: Survey) -> Iterator[Finding]:
    settings = loader.settings
    is_adopted = settings.get(SECTION) is not None or any(filters_in(settings.get("input_cfg")))
    if config.has_loader("train_ds") and not is_adopted:
        problem = "It does not name checkrail, so training would drop rows without a word."
        yield codes.NO_FILTER(place=loader.place, problem=problem, remedy=_cure(config))
    if not loader.uses_lhotse:
        return
    # A trainer that takes all devices may well find several.
    ranks = config.ranks() or 2
    found = pitfalls.seed_pitfall(settings, survey.streamed, survey.mixed, ranks)
    if found is not None:
        yield found
    if config.get(*config.model_keys, "prompt_format") and not settings.get("prompt_format"):
        yield pitfalls.prompt_pitfall()
