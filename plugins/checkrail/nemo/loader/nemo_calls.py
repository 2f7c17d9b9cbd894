"""What NeMo knows and does not pass to an `input_cfg` parser, read from its calling frames.

This is the only module of the plugin that reads frames. Each function gives None where the frame is
not there, as in a fork that has its own copy of NeMo's function.
https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/collections/common/data/lhotse/dataloader.py
https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/collections/common/data/lhotse/cutset.py#L298-L316
"""

from __future__ import annotations

from typing import NamedTuple

from nemo.collections.common.data.lhotse import cutset, dataloader
from nemo.collections.common.tokenizers import TokenizerSpec
from omegaconf import DictConfig

from checkrail.core.callers import variables_of_callers


class SamplerCall(NamedTuple):
    config: DictConfig
    tokenizer: TokenizerSpec | None


def sampler_call() -> SamplerCall | None:
    """The arguments with which NeMo's sampler builder was called."""
    for variables in variables_of_callers(dataloader.__name__, "tokenizer"):
        if "config" in variables:
            return SamplerCall(variables["config"], variables["tokenizer"])
    return None


def dataset_has_tokenizer() -> bool | None:
    """Whether the dataset that NeMo is building a loader for tokenises the transcripts."""
    for variables in variables_of_callers(dataloader.__name__, "dataset"):
        return getattr(variables.get("dataset"), "tokenizer", None) is not None
    return None


def entries_above(entry: DictConfig) -> list[DictConfig] | None:
    """The `input_cfg` entries that hold `entry`, innermost first.

    NeMo's `parse_group` calls itself for each level, so its frames lead from `entry` to the top.
    """
    entries = [each["grp_cfg"] for each in variables_of_callers(cutset.__name__, "grp_cfg")]
    if not entries or entries[0] is not entry:
        return None
    return entries[1:]
