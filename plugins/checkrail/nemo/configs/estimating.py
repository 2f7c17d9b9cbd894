"""What `checkrail nemo estimate` does: from manifests or a config to a plan for each sampler."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from checkrail.core.codes import BAD_OPTION
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.costs import CostModel
from checkrail.nemo.buckets.estimate import Estimate
from checkrail.nemo.buckets.mix import Mix, Part
from checkrail.nemo.buckets.plans import HEADER, Planner, as_lines
from checkrail.nemo.buckets.rules import Bin
from checkrail.nemo.configs.model_tokenizer import tokenizer_files
from checkrail.nemo.configs.sampled_mix import read_mix
from checkrail.nemo.configs.training_config import Loader, TrainingConfig
from checkrail.nemo.data.config_files import read_config, read_input_cfg
from checkrail.nemo.data.corpus import Corpus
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
        self, path: Path, manifests: Sequence[str], tokenizer: Any, reading: dict[str, Any]
    ) -> dict[str, Estimate]:
        """By the name of each part of a `multi_config`, or else "".

        `manifests`, `tokenizer`, `reading` and the planner's limits take the place of the config's.
        """
        is_input_cfg = isinstance(read_input_cfg(path), list)
        content = {"input_cfg": str(path)} if is_input_cfg else read_config(path)
        config, given = TrainingConfig(path, content), vars(self.planner)
        limits = {key: given[key] for key in _LIMITS if given[key]}
        estimates, top = {}, config.loader()
        for loader in config.loaders():
            prompt = loader.settings.get("prompt_format") or config.model_key("prompt_format")
            settings = loader.settings | {"prompt_format": prompt} | reading | limits
            name = "" if loader.keys == top.keys else loader.keys[-1]
            loader = replace(loader, settings=settings)
            estimates[name] = self._of_loader(config, loader, manifests, tokenizer)
        if not estimates:
            raise _no_data(top)
        return estimates

    def _of_loader(
        self, config: TrainingConfig, loader: Loader, manifests: Sequence[str], tokenizer: Any
    ) -> Estimate:
        if manifests:
            sources = [replace(loader.any_source(), name=p, manifests=(p,)) for p in manifests]
            # With no weights, each row counts once.
            loader = replace(loader, settings=loader.settings | {"force_finite": True})
        elif not (sources := loader.sources()):
            raise _no_data(loader)
        with tokenizer_files(config, tokenizer or sources[0].own.get("tokenizer")) as files:
            self._note_characters(files)
            if not files and config.tokenizer() is None:
                raise BAD_OPTION.refusal(
                    place=config.path, problem="It names no tokenizer.", remedy="Give --tokenizer."
                )
            if not files or not loader.settings.get("pretokenize", True):
                finding = codes.BINS_1D(
                    place=loader.place,
                    problem="It gives its sampler no tokens, so its bins are 1D.",
                    remedy="That is so for character models, and without pretokenize.",
                )
                self.report.add(finding)
                files = {}
            mix = read_mix(loader, sources, files, self.report)
        longest = loader.settings.get("max_duration")
        longest = None if mix.in_tokens or longest == math.inf else longest
        planner = replace(self.planner, min_duration=0, max_duration=longest)
        if not self.weight_is_given:
            planner = replace(planner, audio_weight=config.audio_weight())
        unit = loader.settings.get("token_equivalent_duration") or self.model.token_seconds or 1
        return self._estimate(mix, planner, unit if mix.in_tokens else 1)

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
        text += f"{_as_key(name)}:\n{as_lines(settings, '  ')}" if name else as_lines(settings)
    return text


def _as_key(name: str) -> str:
    """In quotes where YAML would read it as something else, as it would `no`."""
    return yaml.safe_dump([name], width=math.inf).removeprefix("- ").strip()


def _no_data(loader: Loader) -> Exception:
    return codes.NO_ROWS.refusal(
        place=loader.place,
        problem="It names no data.",
        remedy="Give a config with train_ds, an input_cfg file, or manifests beside --config.",
    )
