"""What `checkrail nemo check` does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from checkrail.core.discovery import declared, require_package
from checkrail.core.errors import BadValueError
from checkrail.core.findings import VALUE, error, warning
from checkrail.core.io.yaml_files import read_yaml_mapping
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo import FRAMEWORK
from checkrail.nemo.buckets.config import FILTER, read_rules
from checkrail.nemo.buckets.rules import REMEDIES, Rules
from checkrail.nemo.data.audio import inspect_audio
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.loader.tally import KEPT, Tally


@dataclass(frozen=True)
class TrainingConfig:
    """The parts of a NeMo config, or of a bucket plan, that decide what is dropped."""

    rules: Rules
    tokenizer: Any
    reading: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> TrainingConfig:
        content = read_yaml_mapping(path)
        with Options(str(path)) as options:
            model = options.mapping("model", content.get("model", content))
            where = ["model"] if "model" in content else []
            where += ["train_ds"] if "train_ds" in model else []
            loader = options.mapping("train_ds", _resolved(content, where, path))
            entries = loader["input_cfg"] if isinstance(loader.get("input_cfg"), list) else []
            own = next((e for e in entries if isinstance(e, dict) and e.get("type") == FILTER), {})
            if loader.get("use_multimodal_sampling"):
                problem = "is not covered by this check"
                remedy = "Run the filter with metadata_only."
                options.refuse("use_multimodal_sampling", True, problem, remedy)
            rules = read_rules(own, loader, options)
            tokenizer = own.get("tokenizer")
            if tokenizer is None and isinstance(model.get("tokenizer"), dict):
                stated = _resolved(content, [*where[:-1], "tokenizer"], path)
                languages = stated.get("langs") or {}
                tokenizer = {k: v.get("dir") for k, v in languages.items()} or stated.get("dir")
        keys = ("prompt_format", "text_field", "lang_field")
        return cls(rules, tokenizer, {key: loader[key] for key in keys if loader.get(key)})


def _resolved(content: dict[str, Any], keys: list[str], path: Path) -> Any:
    node: Any = content
    for key in keys:
        node = node[key]
    if "${" not in str(node):
        return node
    require_package("omegaconf", extra="nemo")
    import omegaconf

    for name, entry in declared(FRAMEWORK.group("resolvers")).items():
        omegaconf.OmegaConf.register_new_resolver(name, entry.load(), replace=True)
    try:
        node = omegaconf.OmegaConf.select(omegaconf.OmegaConf.create(content), ".".join(keys))
        return omegaconf.OmegaConf.to_container(node, resolve=True)
    except omegaconf.errors.OmegaConfBaseException as cause:
        reason, remedy = str(cause).splitlines()[0], "Give it its value in the file."
        raise BadValueError(
            error("bad-config", path, reason, "has a ${...} that cannot be resolved", remedy)
        ) from None


def check_corpus(
    corpus: Corpus, config: TrainingConfig | None, audio: bool, report: Report
) -> Tally:
    rows = corpus.good_rows(report)
    rows = corpus.with_translations(_with_audio(rows, report) if audio else rows)
    tally = Tally()
    if config is None:
        for block, _ in corpus.counted(rows, report) if corpus.tokenizer else ():
            for row in block:
                tally.add(KEPT, row.fields["duration"])
        for row in rows:
            tally.add(KEPT, row.fields["duration"])
        return tally

    rules = config.rules
    counted = chain.from_iterable(
        zip(*block, strict=True) for block in corpus.counted(rows, report)
    )
    for texts in _by_utterance(counted):
        _foresee(texts, rules, tally, report)
    if tally.dropped > rules.max_drop_share * tally.read:
        problem = f"lose a share of {VALUE}, over max_drop_share = {rules.max_drop_share:g}"
        share, remedy = round(tally.dropped / tally.read, 4), "Estimate the bins on this data."
        report.add(error("too-many-drops", "the manifests", share, problem, remedy))
    return tally


def _by_utterance(counted: Iterator[tuple[Row, int]]) -> Iterator[list[tuple[Row, int]]]:
    """Each row together with its translations."""
    texts: list[tuple[Row, int]] = []
    for row, tokens in counted:
        if texts and row.translation is None:
            yield texts
            texts = []
        texts.append((row, tokens))
    if texts:
        yield texts


def _foresee(texts: list[tuple[Row, int]], rules: Rules, tally: Tally, report: Report) -> None:
    copies = [
        (row, speed, rules.seconds(row.fields["duration"], speed), tokens)
        for row, tokens in texts
        for speed in rules.speeds
    ]
    reasons = rules.for_copies(lambda these: [these.drop_reason(*copy[2:]) for copy in copies])
    for (row, speed, seconds, tokens), reason in zip(copies, reasons, strict=True):
        tally.add(reason or KEPT, seconds)
        if reason is not None:
            problem = "would be dropped" + (f" at speed {speed}" if speed != 1 else "")
            problem += f", with {seconds:g} s and {tokens} tokens"
            name = row.fields.get("audio_filepath")
            report.add(warning(reason, row.place, name, problem, REMEDIES[reason]))


def _with_audio(rows: Iterator[Row], report: Report) -> Iterator[Row]:
    for row in rows:
        # The audio of a tarred manifest is inside its tar files.
        seconds, finding = (0.0, None) if "shard_id" in row.fields else inspect_audio(row)
        if finding is not None:
            report.add(finding)
            row.fields["duration"] = seconds
        if finding is None or finding.severity != "error":
            yield row
