"""`${checkrail.bins:...}` and `${checkrail.batch_sizes:...}`."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import ListConfig, OmegaConf
from xxhash import xxh3_128

from checkrail.core.errors import WriteError
from checkrail.core.io.cache_folders import cache_folder
from checkrail.core.io.files import content_digest
from checkrail.core.io.outputs import atomic_write, locked
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo.buckets.config import read_bins
from checkrail.nemo.buckets.costs import DEFAULT_BUDGET, CostModel
from checkrail.nemo.buckets.mix import Mix, Part
from checkrail.nemo.buckets.plans import FORMAT, Planner
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.tokens import model_files, prompt_format_of

logger = logging.getLogger(__name__)

# Raise this when the same input would give other bins.
_ESTIMATOR_REVISION = 3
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

    Example:
        >>> len(bins("data/train.json", "data/tokenizer", 4))
        4
    """
    manifests = _plain(manifests)
    with Options("checkrail.bins") as options:
        given = options.mapping("options", _plain(more) or {})
        skip_bad = options.flag("skip_bad", given.pop("skip_bad", False))
        reading = {key: given.pop(key) for key in _CORPUS_KEYS if key in given}
        planner = options.construct(
            Planner, {**given, "buckets": buckets}, [*_CORPUS_KEYS, "skip_bad"]
        )
        listed = manifests if isinstance(manifests, list) else [manifests]
        for path in listed:
            options.path("manifest", path)
        with options.including():
            reading.setdefault("prompt_format", prompt_format_of(tokenizer))
            corpus = Corpus(tuple(map(str, listed)), model_files(_plain(tokenizer)), **reading)
    return OmegaConf.create(_cached(corpus, planner, skip_bad))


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

    Example:
        >>> batch_sizes([[10, 25], [20, 50]], 120)
        [10, 5]
    """
    with Options("checkrail.batch_sizes") as options:
        caps = read_bins("bins", _plain(given_bins), options)
        seconds = options.number("budget", budget, above=0)
        model = options.construct(CostModel, options.mapping("options", _plain(more) or {}))
    return OmegaConf.create(model.batch_sizes(caps, seconds))


def _cached(corpus: Corpus, planner: Planner, skip_bad: bool) -> list[list[float]]:
    """Estimation is deterministic, so ranks agree even where they share no cache."""

    def estimate() -> list[list[float]]:
        report = Report(skip_bad=skip_bad)
        lengths = corpus.lengths(report)
        mix = Mix([Part("", planner.select(lengths), lengths.count)])
        sizes_of = partial(CostModel().rows_within, budget=DEFAULT_BUDGET)
        plan = planner.plans(mix, sizes_of)[planner.method]
        report.log(logger)
        return [list(caps) for caps in plan.bins]

    files = list(map(content_digest, corpus.files))
    settings = [getattr(corpus, key) for key in _CORPUS_KEYS], list(corpus.tokenizer), skip_bad
    key = xxh3_128(ascii((_ESTIMATOR_REVISION, files, planner, settings)).encode()).hexdigest()
    path = cache_folder() / "nemo" / f"{key}-{FORMAT}.json"
    if (stored := _read(path)) is not None:
        return stored
    try:
        with locked(path):
            if (stored := _read(path)) is None:
                stored = estimate()
                with atomic_write(path) as file:
                    file.write(json.dumps({"format": FORMAT, "bins": stored}).encode())
    except WriteError as failure:
        logger.warning("%s", failure.findings[0].as_warning("The bins are not cached."))
    return stored or estimate()


def _read(path: Path) -> list[list[float]] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())["bins"]
    return None


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
