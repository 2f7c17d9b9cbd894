"""What `checkrail nemo estimate` does: from manifests or a config to a plan for each sampler."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from checkrail.core.codes import BAD_OPTION
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.costs import CostModel
from checkrail.nemo.buckets.estimate import Estimate
from checkrail.nemo.buckets.mix import Mix, Part
from checkrail.nemo.buckets.plans import HEADER, Planner, as_lines
from checkrail.nemo.buckets.rules import Bin
from checkrail.nemo.configs.lhotse_loaders import filters_in
from checkrail.nemo.configs.model_tokenizer import tokenizer_files
from checkrail.nemo.configs.training_config import Loader, TrainingConfig
from checkrail.nemo.data.config_files import LoaderConfig
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.tokens import TokenizerSource
from checkrail.nemo.data.vocabularies import is_characters

_LIMITS = ("min_duration", "max_duration", "perturb_speed")


@dataclass(frozen=True)
class Estimator:
    planner: Planner
    model: CostModel
    budget: float
    report: Report
    weight_is_given: bool
    """Otherwise a config's model decides the planner's `audio_weight`."""

    def of_corpus(self, corpus: Corpus) -> Estimate:
        self._note_characters(corpus.tokenizer)
        lengths = corpus.lengths(self.report)
        part = Part(", ".join(corpus.manifests), self.planner.select(lengths), lengths.count)
        return self._estimate(Mix([part]), self.planner)

    def of_config(
        self,
        config: TrainingConfig,
        manifests: Sequence[str],
        tokenizer: TokenizerSource,
        reading: dict[str, str],
    ) -> dict[str, Estimate]:
        """By the name of each part of a `multi_config`, or else "".

        `manifests`, `tokenizer`, `reading` and the planner's limits take the place of the config's.
        """
        given: LoaderConfig = dict(reading)
        for key in _LIMITS:
            if getattr(self.planner, key):
                given[key] = getattr(self.planner, key)
        top, estimates = config.loader(), {}
        for loader in config.loaders():
            name = "" if loader.keys == top.keys else loader.keys[-1]
            estimates[name] = self._of_loader(config, loader, manifests, tokenizer, given)
        if not estimates:
            raise codes.NO_ROWS.refusal(
                place=top.place, problem="It has no parts.", remedy="Turn off multi_config."
            )
        return estimates

    def _of_loader(
        self,
        config: TrainingConfig,
        loader: Loader,
        manifests: Sequence[str],
        tokenizer: TokenizerSource,
        given: LoaderConfig,
    ) -> Estimate:
        from checkrail.nemo.planning.given_data import survey_of
        from checkrail.nemo.planning.survey import Surveyor

        own = next(filters_in(loader.settings.get("input_cfg")), {})
        with tokenizer_files(config, tokenizer or own.get("tokenizer")) as files:
            self._note_characters(files)
        if not files and config.tokenizer() is None:
            raise BAD_OPTION.refusal(
                place=config.path, problem="It names no tokenizer.", remedy="Give --tokenizer."
            )
        is_2d = bool(files) and loader.settings.get("pretokenize", True)
        if not is_2d:
            finding = codes.BINS_1D(
                place=loader.place,
                problem="It gives its sampler no tokens, so its bins are 1D.",
                remedy="That is so for character models, and without pretokenize.",
            )
            self.report.add(finding)
        settings = _without_bins(loader.settings, is_2d)
        if not settings.get("prompt_format"):
            prompt = config.model_key("prompt_format")
            if prompt:
                given = {"prompt_format": prompt} | given
        surveyor = Surveyor(config, self.report, tokenizer, audio=False, for_training=False)
        survey = survey_of(surveyor, replace(loader, settings=settings), manifests, given)
        self.report.raise_errors()
        mix = replace(survey.mix, is_2d=is_2d and survey.mix.is_2d)
        longest = (settings | given).get("max_duration")
        if mix.in_tokens or longest == math.inf:
            longest = None
        if longest is not None:
            # An augmentor may make rows longer than the limit.
            longest = max(longest, float(mix.lengths.seconds[-1]))
        planner = replace(self.planner, min_duration=0, max_duration=longest)
        if not self.weight_is_given:
            planner = replace(planner, audio_weight=config.audio_weight())
        if not mix.in_tokens:
            return self._estimate(mix, planner)
        # The cost model counts in seconds, and these bins in tokens.
        unit = settings.get("token_equivalent_duration") or self.model.token_seconds or 1
        return self._estimate(mix, planner, unit)

    def _estimate(self, mix: Mix, planner: Planner, unit: float = 1) -> Estimate:
        def sizes_of(bins: Sequence[Bin]) -> list[int]:
            return self.model.batch_sizes([(n * unit, cap) for n, cap in bins], self.budget)

        return Estimate.of(mix, planner, sizes_of)

    def _note_characters(self, files: dict[str, Path]) -> None:
        if any(map(is_characters, files.values())):
            finding = codes.BINS_OF_LABELS(
                place="the tokenizer",
                problem="It is of characters, which NeMo's models do not pass to their sampler.",
                remedy="2D bins need a loader that does. For 1D bins, give only --config.",
            )
            self.report.add(finding)


def as_yaml(estimates: dict[str, Estimate]) -> str:
    text = HEADER
    for name, each in estimates.items():
        settings = each.plan.settings(each.batch_sizes)
        if name:
            text += f"{_as_key(name)}:\n" + as_lines(settings, indent="  ")
        else:
            text += as_lines(settings)
    return text


def _as_key(name: str) -> str:
    """In quotes where YAML would read it as something else, as it would `no`."""
    return yaml.safe_dump([name], width=math.inf).removeprefix("- ").strip()


def _without_bins(settings: LoaderConfig, has_tokens: bool) -> LoaderConfig:
    """The present bins are no limit for new ones. This takes a loader, or an entry of it."""
    dropped = ["bins", "bucket_duration_bins", "bucket_batch_size", "strict"]
    for key in ("min_tps", "max_tps", "min_tpt", "max_tpt"):
        if isinstance(settings.get(key), list) or not has_tokens:
            dropped.append(key)
    rest = {key: value for key, value in settings.items() if key not in dropped}
    entries = rest.get("input_cfg")
    if isinstance(entries, list):
        rest["input_cfg"] = [
            _without_bins(entry, has_tokens) if isinstance(entry, dict) else entry
            for entry in entries
        ]
    return rest
