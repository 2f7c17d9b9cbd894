"""The tokenizer files with which a config's model will count tokens."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from checkrail.nemo.configs.training_config import TrainingConfig
from checkrail.nemo.data.tokens import TokenizerSource, model_files
from checkrail.nemo.data.vocabularies import is_characters
from checkrail.nemo.framework import FRAMEWORK

_SPECIAL = "spl_tokens"


@contextmanager
def tokenizer_files(
    config: TrainingConfig, given: TokenizerSource | None = None, *, characters: bool = False
) -> Iterator[dict[str, Path]]:
    """Empty if neither `given` nor the config names a tokenizer.

    NeMo's character models give their sampler none, so their labels count only on request.
    """
    stated = given or config.tokenizer()
    with tempfile.TemporaryDirectory() as scratch:
        # Canary's script builds the tokenizer of its special tokens when training starts.
        if isinstance(stated, dict) and stated.get(_SPECIAL, "") is None and config.get(_SPECIAL):
            folder = config.get(_SPECIAL, "model_dir")
            built = folder is not None and Path(folder, "tokenizer.model").is_file()
            if not built or config.get(_SPECIAL, "force_rebuild"):
                FRAMEWORK.require()
                from checkrail.nemo.data.nemo_tokens import build_special_tokenizer

                folder = scratch
                build_special_tokenizer(config.get(_SPECIAL, "tokens"), folder)
            stated = stated | {_SPECIAL: folder}
        files = model_files(stated or {})
        if not (given or characters) and any(map(is_characters, files.values())):
            files = {}
        yield files
