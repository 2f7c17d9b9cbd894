"""Find the loader that an `input_cfg` entry belongs to. NeMo gives a parser only the entry."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from nemo.collections.common.data.lhotse import cutset, dataloader
from nemo.collections.common.tokenizers import TokenizerSpec
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError

from checkrail.core.callers import variables_of_callers
from checkrail.core.findings import quoted
from checkrail.nemo import codes
from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.loader import rehearsal

_HARMLESS_HOLDERS = ("group", "lhotse_as_conversation")
_AUGMENTATION = (
    *("perturb_speed", "truncate_duration", "pad_min_duration", "noise_path"),
    *("cut_into_windows_duration", "cut_text_into_windows_tokens"),
)


@dataclass(frozen=True)
class LoaderContext:
    config: DictConfig
    above: list[DictConfig]
    """The entries that hold this one, innermost first."""

    alone: bool
    """Whether this entry is the loader's only source."""

    tokenizer: TokenizerSpec | None
    tokenizer_known: bool
    """False where the sampler is not built by NeMo's own function, which would tell."""

    reads_text: bool
    """Whether the sampler or the dataset has a tokenizer. A character model's is the dataset's."""

    @classmethod
    def of(cls, entry: DictConfig) -> LoaderContext:
        call = next(variables_of_callers(dataloader.__name__, "tokenizer"), {})
        above: list[DictConfig] = []
        config, alone = None, True
        # In OmegaConf's relative keys, ".." is the entry's list and "..." the mapping around that.
        while config is None and (holder := _parent(entry, 2 * len(above) + 3)) is not None:
            alone = alone and len(_parent(entry, 2 * len(above) + 2)) == 1
            if "type" in holder:
                above.append(holder)
            else:
                config = holder
        if config is None and call:
            # NeMo loads an input_cfg file as a tree of its own, which leads to no loader.
            config, alone = call["config"], False
            above = [v["grp_cfg"] for v in variables_of_callers(cutset.__name__, "grp_cfg")][1:]
        if config is None:
            raise codes.LOADER_UNKNOWN.refusal(
                place=FILTER,
                problem="The loader's config cannot be reached from this entry.",
                remedy="Put the entry in the loader's own input_cfg, not in a file.",
            )
        for holder in above:
            if holder.type not in _HARMLESS_HOLDERS:
                raise codes.LOADER_UNKNOWN.refusal(
                    place=FILTER,
                    problem=f"An entry of type {quoted(holder.type)} above it may change its rows.",
                    remedy="Put that entry inside the filter.",
                    value=holder.type,
                )
        if (rehearsed := rehearsal.current.get()) is not None:
            return cls(config, above, alone, rehearsed.tokenizer, True, rehearsed.reads_text)
        known = call.get("config") is config
        tokenizer = call["tokenizer"] if known else None
        dataset = next(variables_of_callers(dataloader.__name__, "dataset"), {}).get("dataset")
        reads_text = tokenizer is not None or getattr(dataset, "tokenizer", None) is not None
        return cls(config, above, alone, tokenizer, known, reads_text)

    @property
    def has_sampler(self) -> bool:
        """A config that is only read as a CutSet need not have every key of NeMo's schema."""
        keys = (field.name for field in fields(dataloader.LhotseDataLoadingConfig))
        return set(keys) <= set(self.config.keys())

    @property
    def tags(self) -> dict[str, Any]:
        """Those that NeMo attaches after the filter. An outer entry's tag replaces an inner one."""
        return {key: tag for entry in self.above for key, tag in (entry.get("tags") or {}).items()}

    @property
    def converter(self) -> str | None:
        """The type of an entry above that turns the filter's examples into others."""
        return next((entry.type for entry in self.above if entry.type != "group"), None)

    def settings(self) -> dict[str, Any]:
        """The loader's keys as they will take effect, but for `input_cfg`."""
        unused = ("input_cfg", *(() if self.has_sampler else _AUGMENTATION))
        keys = [str(key) for key in self.config if key not in unused]
        settings = {key: plain(OmegaConf.select(self.config, key)) for key in keys}
        # Only if NeMo tokenises the very examples of the filter can it be left to judge them.
        direct = self.tokenizer is not None and self.converter is None
        return settings if direct else settings | {"pretokenize": False}

    def filter_removes_all(self) -> bool:
        """Whether the filter should itself take out the rows that NeMo would drop.

        That is the safer way, but where a random draw lies between the two, as in mixing or
        augmentation, it would give the other rows different batches than stock.
        """
        if not self.has_sampler:
            return True
        return self.alone and not any(self.config.get(key) for key in _AUGMENTATION)

    def estimates_bins(self) -> bool:
        """Whether the sampler reads rows while it is being built, to choose its own bins."""
        if not self.has_sampler or not self.config.use_bucketing:
            return False
        return dataloader.determine_bucket_duration_bins(self.config) is None


def plain(value: Any) -> Any:
    """Dicts, lists and strings in place of OmegaConf's containers and of paths."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [plain(entry) for entry in value]
    return str(value) if isinstance(value, Path) else value


def _parent(node: DictConfig, dots: int) -> Any:
    try:
        return OmegaConf.select(node, "." * dots)
    except ConfigKeyError:
        return None
