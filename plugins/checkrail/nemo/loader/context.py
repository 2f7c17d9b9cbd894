"""Find the loader that an `input_cfg` entry belongs to. NeMo gives a parser only the entry."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from nemo.collections.common.data.lhotse import dataloader
from nemo.collections.common.tokenizers import TokenizerSpec
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError

from checkrail.core.findings import quoted
from checkrail.nemo import codes
from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.data.config_files import LoaderConfig
from checkrail.nemo.loader import nemo_calls
from checkrail.nemo.loader.dry_run import current_dry_run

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
    """Whether the sampler or the dataset may have a tokenizer, so that rows need a text."""

    @classmethod
    def of(cls, entry: DictConfig) -> LoaderContext:
        call = nemo_calls.sampler_call()
        config, above, alone = _walk_up(entry)
        if config is None:
            # NeMo loads an input_cfg file as a tree of its own, which leads to no loader.
            holders = nemo_calls.entries_above(entry)
            if call is None or holders is None:
                raise codes.LOADER_UNKNOWN.refusal(
                    place=FILTER,
                    problem="The loader's config cannot be reached from this entry.",
                    remedy="Put the entry in the loader's own input_cfg, not in a file.",
                )
            config, above, alone = call.config, holders, False
        for holder in above:
            if holder.type not in _HARMLESS_HOLDERS:
                raise codes.LOADER_UNKNOWN.refusal(
                    place=FILTER,
                    problem=f"An entry of type {quoted(holder.type)} above it may change its rows.",
                    remedy="Put that entry inside the filter.",
                    value=holder.type,
                )
        dry_run = current_dry_run.get()
        if dry_run is not None:
            return cls(config, above, alone, dry_run.tokenizer, True, dry_run.reads_text)
        tokenizer, known = None, False
        if call is not None and call.config is config:
            tokenizer, known = call.tokenizer, True
        # A character model gives its tokenizer to the dataset alone.
        dataset_reads_text = nemo_calls.dataset_has_tokenizer()
        if dataset_reads_text is None:
            # Assume that an unseen dataset does. It would train a row without text as silence.
            dataset_reads_text = _has_sampler(config)
        reads_text = tokenizer is not None or dataset_reads_text
        return cls(config, above, alone, tokenizer, known, reads_text)

    @property
    def has_sampler(self) -> bool:
        return _has_sampler(self.config)

    @property
    def tags(self) -> dict[str, object]:
        """Those that NeMo attaches after the filter. An outer entry's tag replaces an inner one."""
        return {key: tag for entry in self.above for key, tag in (entry.get("tags") or {}).items()}

    @property
    def converter(self) -> str | None:
        """The type of an entry above that turns the filter's examples into others."""
        return next((entry.type for entry in self.above if entry.type != "group"), None)

    def settings(self) -> LoaderConfig:
        """The loader's keys as they will take effect, but for `input_cfg`."""
        unused = {"input_cfg"}
        if not self.has_sampler:
            unused.update(_AUGMENTATION)
        keys = [str(key) for key in self.config if key not in unused]
        settings = {key: plain(OmegaConf.select(self.config, key)) for key in keys}
        # The filter can reuse NeMo's tokens only if NeMo tokenises the very examples that it sees.
        if self.tokenizer is None or self.converter is not None:
            settings["pretokenize"] = False
        return settings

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


def _has_sampler(config: DictConfig) -> bool:
    """NeMo fills in its whole schema for a sampler, but not for a config read as a CutSet."""
    keys = {field.name for field in fields(dataloader.LhotseDataLoadingConfig)}
    return keys <= set(config.keys())


def _walk_up(entry: DictConfig) -> tuple[DictConfig | None, list[DictConfig], bool]:
    """The loader's config, the entries between, and whether `entry` is the only source."""
    above: list[DictConfig] = []
    alone = True
    while True:
        # In OmegaConf's relative keys, ".." is the entry's list and "..." the mapping around that.
        dots = 2 * len(above) + 2
        holder = _parent(entry, dots + 1)
        if holder is None:
            return None, above, alone
        if len(_parent(entry, dots)) != 1:
            alone = False
        if "type" not in holder:
            return holder, above, alone
        above.append(holder)


def _parent(node: DictConfig, dots: int) -> Any:
    try:
        return OmegaConf.select(node, "." * dots)
    except ConfigKeyError:
        return None
