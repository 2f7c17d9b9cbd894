"""`${checkrail.bins:...}` and `${checkrail.batch_sizes:...}`."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import ListConfig, OmegaConf

from checkrail.core.findings import quoted
from checkrail.core.io.cache import Entry, cached
from checkrail.core.io.files import content_digest, reading
from checkrail.core.io.outputs import atomic_write
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo.buckets.config import read_bins
from checkrail.nemo.buckets.costs import DEFAULT_BUDGET, MAX_BUDGET, CostModel
from checkrail.nemo.buckets.mix import Mix, Part
from checkrail.nemo.buckets.plans import Planner
from checkrail.nemo.data.config_files import as_list
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.tokens import is_character_model, model_files, prompt_format_of

logger = logging.getLogger(__name__)

_BINS = "bins.json"
_PACKAGES = ("numpy", "sentencepiece", "tokenizers", "transformers", "nemo-toolkit", "lhotse")
_CORPUS_KEYS = ("prompt_format", "text_field", "lang_field")


def bins(
    manifests: str | Sequence[str],
    tokenizer: str | Mapping[str, str] | Sequence[str],
    buckets: int,
    more: Mapping[str, Any] | None = None,
) -> ListConfig:
    """`${checkrail.bins:...}`: the bins of `checkrail nemo estimate`, cached by content.

    Args:
        manifests: A manifest's path, or a list of them.
        tokenizer: A tokenizer's file or folder, a `.nemo` file, a mapping from language to one of
            those, or a list of characters.
        buckets: The most bins in all.
        more: The command's other options, as in `{max_duration: 20}`.

    Examples:
        >>> len(bins("data/train.json", "data/tokenizer", 4))
        4
    """
    manifests = _plain(manifests)
    with Options("checkrail.bins") as options:
        given = options.mapping("options", _plain(more) or {})
        skip_bad = options.flag("skip_bad", given.pop("skip_bad", False))
        fields = {key: given.pop(key) for key in _CORPUS_KEYS if key in given}
        for key, value in fields.items():
            if not isinstance(value, str) and (key, value) != ("prompt_format", None):
                options.refuse(
                    key, value, problem=f"{quoted(value)} is not text.", remedy="Give a name."
                )
        planner = options.construct(
            Planner, {**given, "buckets": buckets}, [*_CORPUS_KEYS, "skip_bad"]
        )
        listed = as_list(manifests)
        for path in listed:
            options.path("manifest", path)
        with options.including():
            fields.setdefault("prompt_format", prompt_format_of(tokenizer))
            corpus = Corpus(tuple(map(str, listed)), model_files(_plain(tokenizer)), **fields)
    if is_character_model(tokenizer, corpus.tokenizer):
        corpus = replace(corpus, tokenizer={})
    return OmegaConf.create(_estimated(corpus, planner, skip_bad))


def batch_sizes(
    given_bins: Sequence[float | Sequence[float]],
    budget: float = DEFAULT_BUDGET,
    more: Mapping[str, Any] | None = None,
) -> ListConfig:
    """`${checkrail.batch_sizes:...}`: a batch size for each bin, from the cost model.

    Args:
        given_bins: The loader's `bucket_duration_bins`.
        budget: What a batch may cost, in seconds of audio.
        more: The cost model's options, as in `{token_seconds: 0.1}`.

    Examples:
        >>> batch_sizes([[10, 25], [20, 50]], 120)
        [10, 5]
    """
    with Options("checkrail.batch_sizes") as options:
        caps = read_bins("bins", _plain(given_bins), options)
        seconds = options.number("budget", budget, above=0, maximum=MAX_BUDGET)
        model = options.construct(CostModel, options.mapping("options", _plain(more) or {}))
    return OmegaConf.create(model.batch_sizes(caps, seconds))


def _estimated(corpus: Corpus, planner: Planner, skip_bad: bool) -> list[float | list[float]]:
    """Estimation is deterministic, so ranks agree even where they share no cache."""

    def build(entry: Entry) -> None:
        report = Report(skip_bad=skip_bad)
        lengths = corpus.lengths(report)
        part = Part("", planner.select(lengths), lengths.count)
        sizes_of = partial(CostModel().rows_within, budget=DEFAULT_BUDGET)
        plan = planner.plans(Mix([part], is_2d=bool(corpus.tokenizer)), sizes_of)[planner.method]
        report.log(logger)
        with atomic_write(entry.folder / _BINS) as file:
            file.write(json.dumps(plan.for_nemo).encode())

    # By content alone, as a tokenizer's file may itself be in the cache.
    tokenizers = [(name, p.suffix, content_digest(p)) for name, p in corpus.tokenizer.items()]
    entry = cached(
        "nemo-bins",
        build,
        sources=list(map(os.path.abspath, corpus.paths)),
        options=(planner, tokenizers, skip_bad, [getattr(corpus, key) for key in _CORPUS_KEYS]),
        content=[content_digest(Path(path)) for path in corpus.paths],
        packages=_PACKAGES,
        logger=logger,
    )
    with reading(entry.folder):
        return json.loads((entry.folder / _BINS).read_bytes())


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
