"""The lengths of sources that only NeMo can read, such as text and conversations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nemo.collections.common.data.lhotse import cutset

from checkrail.nemo.buckets.rules import Bin, Rules
from checkrail.nemo.data.nemo_tokens import TokenCounter, load_tokenizer
from checkrail.nemo.loader.accounts import reading_source
from checkrail.nemo.loader.drop_reasons import DropRules

_ONE_PASS = {"force_finite": True, "metadata_only": True, "shuffle": True, "shard_seed": 0}
_UNSET = ("max_open_streams", "slice_length", "reweight_temperature")


def lengths_by_row(
    name: str,
    entry: Mapping[str, Any],
    loader: Mapping[str, Any],
    rules: Rules,
    files: Mapping[str, Path],
) -> Iterator[list[Bin]]:
    prompt = loader.get("prompt_format")
    count = TokenCounter(load_tokenizer(files, prompt), prompt) if files else None
    drop_rules = DropRules(rules, count, loader, skip_bad=False)
    config = {**loader, **_ONE_PASS, **dict.fromkeys(_UNSET), "input_cfg": [dict(entry)]}
    with reading_source(name):
        for example in cutset.read_cutset_from_config(config)[0]:
            yield drop_rules.lengths_of(example)
