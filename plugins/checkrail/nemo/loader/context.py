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

_AUGMENTATION = (
    *("perturb_speed", "truncate_duration", "pad_min_duration", "noise_path"),
    *("cut_into_windows_duration", "cut_text_into_windows_tokens"),
)


@dataclass(frozen=True)
class LoaderContext:
    config: DictConfig | None
    above: list[DictConfig]
    """The entries that hold this one, innermost first."""

    alone: bool
    """Whether this entry is the loader's only source."""

    tokenizer: TokenizerSpec | None
    tokenizer_known: bool
    """False where the sampler is not built by NeMo's own function, which would tell."""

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
        known = config is not None and call.get("config") is config
        return cls(config, above, alone, call["tokenizer"] if known else None, known)

    @property
    def has_sampler(self) -> bool:
        """A config that is only read as a CutSet need not have every key of NeMo's schema."""
        keys = (field.name for field in fields(dataloader.LhotseDataLoadingConfig))
        return self.config is not None and set(keys) <= set(self.config.keys())

    @property
    def tags(self) -> dict[str, Any]:
        """Those that NeMo attaches after the filter. An outer entry's tag replaces an inner one."""
        return {key: tag for entry in self.above for key, tag in (entry.get("tags") or {}).items()}

    @property
    def converter(self) -> str | None:
        """The type of an entry above that turns the filter's examples into others."""
        return next((entry.type for entry in self.above if entry.type != "group"), None)

    @property
    def is_altered(self) -> bool:
        """Whether an entry above may change rows in ways that are not known here."""
        return self.converter is not None and self.converter != "lhotse_as_conversation"

    def settings(self) -> dict[str, Any]:
        """The loader's keys as they will take effect, but for `input_cfg`."""
        if self.config is None:
            return {"pretokenize": False}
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
        if self.config is None or not self.has_sampler or self.is_altered:
            return True
        return self.alone and not any(self.config.get(key) for key in _AUGMENTATION)

    def estimates_bins(self) -> bool:
        """Whether the sampler reads rows while it is being built, to choose its own bins."""
        if self.config is None or not self.has_sampler or not self.config.use_bucketing:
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
